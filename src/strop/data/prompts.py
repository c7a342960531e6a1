"""Build a row's prompt, including related columns: the system prompt, the history, a context or an input."""

import logging
import math
import re
from collections.abc import Collection, Iterable
from typing import Any

from strop.chat.prefill import END_OF_USER_TURN, is_rendered
from strop.core.message import Message, Prompt, as_messages, image_parts
from strop.data.columns import (
    ANSWER_COLUMNS,
    CHOICE_COLUMNS,
    CONVERSATION_COLUMNS,
    IMAGE_COLUMNS,
    PROMPT_COLUMNS,
    has_value,
    lookup,
)
from strop.data.images import is_media, parts_of, warn_of_other_images, with_images
from strop.data.messages import MEDIA_KEYS, ROLE_OF, has_content, messages_in
from strop.data.rows import Row
from strop.data.tasks import InvalidRow, cell, clean_text, column_of, composed

SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction")
HISTORY_COLUMNS = ("history", "chat_history", "conversation_history")
BEFORE_QUESTION = ("instruction", "context", "contexts", "passage", "paragraph", "article", "story", "document", "body")
AFTER_QUESTION = ("input",)
ADDED_COLUMNS = (*SYSTEM_COLUMNS, *HISTORY_COLUMNS, *BEFORE_QUESTION, *AFTER_QUESTION)
# These columns change what a row means, but where they belong in the prompt cannot be guessed safely.
UNSUPPORTED_COLUMNS = (
    *("question", "problem", "prompt", "query", "documents", "passages", "paragraphs", "evidence", "table"),
    *("examples", "few_shot", "few_shot_examples", "schema", "tools", "functions"),
)
KNOWN_COLUMNS = frozenset((*ADDED_COLUMNS, *MEDIA_KEYS, *UNSUPPORTED_COLUMNS, *CHOICE_COLUMNS))

_NOT_PLAIN = KNOWN_COLUMNS.union(IMAGE_COLUMNS)
_OPEN_ENDING = re.compile(r"(?:[:=,(\[{]|<\w+>|```\w+|\bis|\.\.\.|…)\s*$")
_FINISHED = re.compile(r"\d|\\boxed|####|</answer>|```")
SHORT_PREFILL = 200  # characters


def prompt_of(row: Row, column: str | None = None, ignored: Collection[str] = ()) -> Prompt:
    """Build a task's prompt: text for one user message without images, or else messages. A final reply is dropped.

    `ignored` names the columns that the caller reads itself.
    """
    name = column_of(row, [column] if column else PROMPT_COLUMNS)
    text, value = cell(row, [name]), lookup(row.values, name)
    messages = messages_in(value, as_written=True)
    warn_of_other_images(row)
    if messages is None:
        if not isinstance(value, str):
            raise InvalidRow(f"the prompt is {value!r:.60}, not text or a list of messages.")
        if _NOT_PLAIN.intersection(row.values) <= {name} and not is_rendered(value):  # the fast path, for most rows
            return text
        messages = as_messages(value)
    prefill = _take_prefill(row, name, messages)
    if not any(message.role == "user" and has_content(message) for message in messages):
        raise InvalidRow("the prompt has no message from the user.")
    for role in {message.role for message in messages}.difference(ROLE_OF):
        row.report("role", f'the prompt has the unusual role "{role:.60}", which a chat template may leave out.')
    messages = with_columns(row, name, messages, ignored=ignored)
    for message in messages:
        if not image_parts([message]):
            message["content"] = (composed if is_rendered(message.content) else clean_text)(message.content)
    messages = with_images(row, messages)
    if len(messages) == 1 and not prefill and not image_parts(messages):
        return messages[0].content
    return [dict(message) for message in messages + prefill]


def with_columns(
    row: Row,
    name: str,
    messages: list[Message],
    *,
    added: Collection[str] = ADDED_COLUMNS,
    ignored: Collection[str] = (),
    unused: Collection[str] = (),
) -> list[Message]:
    """Merge the row's `added` columns into `messages`, which came from the column `name`, unless already present.

    Warns once about columns that are well known or in `unused`, and are neither merged nor `ignored`.
    """
    remaining = {
        column: value
        for column, value in row.values.items()
        if (column in KNOWN_COLUMNS or column in unused) and column != name and column not in ignored
        if has_value(value) and (value != "[]" or column == "input")
    }
    if not remaining:
        return messages
    text = "\n".join(message.content for message in messages)
    _refuse_media(remaining, text)
    questions = [message for message in messages if message.role == "user"]
    if not questions or is_rendered(text):
        added = ()
    messages, before, after = list(messages), list[str](), list[str]()
    for column in ADDED_COLUMNS:
        if column not in remaining or column not in added:
            continue
        value = remaining[column]
        if column in SYSTEM_COLUMNS:
            if any(message.role in ("system", "developer") for message in messages):
                continue
            messages[:0] = messages_in(value) or [Message(role="system", content=composed(str(value)))]
        elif column in HISTORY_COLUMNS:
            if len(questions) > 1 or not (history := messages_in(value, pairs=True)):
                continue
            start = next(index for index, message in enumerate(messages) if message is questions[0])
            messages[start:start] = history
        elif (name, column) == ("instruction", "input"):  # Alpaca's layout
            after.append(str(value))
        elif (part := _plain_text(value)) and not _is_redundant(column, part, text):
            (before if column in BEFORE_QUESTION else after).append(part.strip())
            row.report(column, f'the column "{column}" is added to the prompt.', logging.INFO)
        else:
            continue
        del remaining[column]
    if before or after:
        questions[-1]["content"] = _surrounded(questions[-1], before, after)
    if names := [column for column in remaining if f"unused {column}" not in row.reported]:
        warn_unused(
            row, [column for column in names if not _is_redundant(column, _plain_text(remaining[column]), text)]
        )
    return messages


def warn_unused(row: Row, columns: Iterable[str]) -> None:
    if names := [column for column in columns if f"unused {column}" not in row.reported]:
        quoted = ", ".join(f'"{name}"' for name in names)
        row.report(
            f"unused {names[0]}",
            f"these columns are not used: {quoted}. If the model should see them, put them in the row's messages.",
        )
        row.reported.update(f"unused {name}" for name in names)


def appended(prompt: Prompt, text: str) -> Prompt:
    """Append a paragraph to the prompt's last user turn."""
    if isinstance(prompt, str):
        end = [*END_OF_USER_TURN.finditer(prompt)][-1].start() if is_rendered(prompt) else len(prompt)
        return f"{prompt[:end]}\n\n{text}{prompt[end:]}"
    messages = as_messages(prompt)
    question = next(message for message in reversed(messages) if message.role == "user")
    has_images = image_parts([question])
    question["content"] = _surrounded(question, [], [text]) if has_images else appended(question.content, text)
    return messages


def _surrounded(message: Message, before: list[str], after: list[str]) -> str | list[Any]:
    """The message's content, with paragraphs before its first text and after its end."""
    if not image_parts([message]):
        return composed("\n\n".join([*before, message.content, *after]))
    parts = parts_of(message)
    if parts[-1]["type"] != "text":
        parts.append({"type": "text", "text": ""})
    first = next(index for index, part in enumerate(parts) if part["type"] == "text")
    for index, start, end in ((first, before, []), (-1, [], after)):
        text = "\n\n".join(filter(None, [*start, parts[index]["text"], *end]))
        parts[index] = {"type": "text", "text": composed(text)}
    return parts if parts[-1]["text"] else parts[:-1]


def mentions(text: str, part: str) -> bool:
    """Whether the text holds `part` as whole words, whatever the white space."""
    text, part = (" ".join(composed(each).split()) for each in (text, part))
    return part in text and (len(part) > 20 or bool(re.search(rf"(?<!\w){re.escape(part)}(?!\w)", text)))


def is_prefill(message: Message, max_characters: float = math.inf) -> bool:
    """Whether an assistant message is marked as a prefill, or is short enough and visibly unfinished."""
    if message.get("prefix") or message.get("partial"):  # as DeepSeek's, Mistral's and Qwen's APIs mark it
        return True
    text = message.content
    is_open = bool(_OPEN_ENDING.search(text[-100:])) or text.count("<think>") > text.count("</think>")
    return is_open and len(text) <= max_characters and not message.tool_calls


def _take_prefill(row: Row, name: str, messages: list[Message]) -> list[Message]:
    """Pop the trailing assistant messages. Return the prefill that the model should continue, if there is one."""
    replies = []
    while messages and messages[-1].role == "assistant":
        replies.append(messages.pop())
    if not any(reply.content.strip() for reply in replies):
        return []
    # A conversation column usually ends with the full reply, so a long unfinished reply is truncated, not a prefill.
    is_conversation, reply = name in CONVERSATION_COLUMNS, replies[0]
    if len(replies) == 1 and is_prefill(reply, SHORT_PREFILL if is_conversation else math.inf):
        row.report("prefill", "the prompt ends with the start of a reply, which the model continues.", logging.INFO)
    elif is_conversation:
        return []
    elif len(replies) == 1 and not reply.tool_calls and not _may_hold_answer(row, reply.content):
        row.report(
            "likely prefill",
            "the assistant's message at the end of the prompt is treated as a prefill, which the model continues. "
            'Give it "prefix": true if it is one, or else remove it.',
        )
    else:
        row.report(
            "reply",
            "the assistant's message at the end of the prompt may give the answer away, so it is left out. "
            'If it is a prefill for the model to continue, give it "prefix": true.',
        )
        return []
    return [Message(reply, content=composed(reply.content))]


def _may_hold_answer(row: Row, text: str) -> bool:
    cells = [*row.values.values(), *(lookup(row.values, column) for column in ANSWER_COLUMNS)]
    answers = (value.casefold() for value in cells if isinstance(value, str) and value.strip())
    return bool(_FINISHED.search(text)) or any(mentions(text.casefold(), answer) for answer in answers)


def _refuse_media(columns: dict[str, Any], text: str) -> None:
    for column in columns.keys() & MEDIA_KEYS:
        if is_media(columns[column], text):
            raise InvalidRow(f'the column "{column}" has a video or a sound, and only text and images can be used.')


def _plain_text(value: Any) -> str:
    """Convert text, a number, or a list of them to text. Returns "" for any other value."""
    items = value if isinstance(value, list) else [value]
    return "\n\n".join(map(str, items)) if all(isinstance(item, str | int | float) for item in items) else ""


def _is_redundant(column: str, part: str, text: str) -> bool:
    """Whether the prompt already contains the column's text, or the column is another form of the prompt."""
    return bool(part) and (mentions(text, part) or (column in PROMPT_COLUMNS and mentions(part, text)))
