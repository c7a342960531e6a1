"""Convert a row to one conversation for SFT, or to a chosen and a rejected conversation for preference training."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from strop.core.message import Message, as_messages
from strop.data.choices import with_answer_style, with_choices
from strop.data.columns import CHOICE_COLUMNS, CONVERSATION_COLUMNS, has_value, listed
from strop.data.images import warn_of_other_images, with_images
from strop.data.messages import messages_in, tools_of, transcript_in
from strop.data.prompts import SYSTEM_COLUMNS, is_prefill, with_columns
from strop.data.rows import TABLE_SUFFIXES, Row, is_data_set, read_rows
from strop.data.tasks import InvalidRow, template_kwargs, warn_if_autoformatted

PROMPTS = ("prompt", "question", "problem", "instruction", "input", "query")
REPLIES = ("completion", "response", "output", "solution", "answer", "final_answer", "answerkey", "answer_key")
TOOLS = ("tools", "functions")
_KINDS = ("response", "completion", "output", "answer", "reply", "text", "messages", "conversation", "conversations")
_CHOSEN, _REJECTED = ("chosen", "preferred", "accepted"), ("rejected", "non_preferred", "dispreferred")
CHOSEN, REJECTED = (
    (*alone, *(name for word in words for kind in _KINDS for name in (f"{word}_{kind}", f"{kind}_{word}")))
    for alone, words in ((_CHOSEN, (*_CHOSEN, "winning", "good")), (_REJECTED, (*_REJECTED, "losing", "bad")))
)
# Columns that are false for a reply that should not be imitated, as in KTO's data.
ROW_FLAGS = ("label", "kto_tag", "desirable", "is_correct", "correct", "train", "weight")
BAD_LABELS = ("false", "bad", "undesirable", "rejected", "incorrect", "wrong")
# Keys that are false or 0 for a message that is not trained on. torchtune's "masked" is the opposite.
MESSAGE_FLAGS = "weight train training trainable loss loss_mask step_loss_mask loss_weight label".split()
UNCLEAR_MESSAGE_FLAGS = ("mask", "train_detail", "loss_scale")
UNUSED = ("reasoning", "reasoning_content", "thinking", "thought", "cot", "rationale", "score", "rating", "reward")

# The prompt's column, the prompt messages, and the messages that follow it (one list, or chosen and rejected).
Parts = tuple[str, list[Message], list[list[Message]]]

_PREFERENCE = re.compile("chosen|reject|prefer|negative_(response|completion|output|answer)")
_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


@dataclass(frozen=True)
class Conversation:
    """`trained` holds the indices of the assistant messages in the loss. `variables` go to the chat template."""

    messages: Sequence[Message]
    trained: Sequence[int]
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)


def conversation_rows(path: str, config: str | None = None, split: str | None = None) -> Iterator[Row]:
    """Read rows, and strip the padding that their format added: spaces around cells, and nulls in Arrow structs."""
    suffixes = {suffix.lower() for suffix in Path(path).suffixes[-2:]}
    is_table, is_arrow = not suffixes.isdisjoint(TABLE_SUFFIXES), ".parquet" in suffixes or is_data_set(path)
    rows = read_rows(path, config=config, split=split, columns=(*PROMPTS, *REPLIES, *CHOSEN, *REJECTED))

    def stripped(row: Row) -> Row:
        values = {name: _strip_padding(value, is_table) for name, value in row.values.items()}
        if is_table and (name := _first(values, REPLIES)):
            warn_if_autoformatted(row, str(values[name]))
        return replace(row, values=values)

    return with_answer_style(
        map(stripped, rows) if is_table or is_arrow else rows,
        lambda row: str(row.values[_required(row.values, REPLIES)]).strip(),
    )


def is_marked_bad(row: Row, filtered: Collection[str]) -> bool:
    """Whether a flag column marks the reply as one not to imitate. Columns in `filtered` are not checked."""
    for name in ROW_FLAGS:
        if name in filtered or not has_value(value := row.values.get(name)) or _rejected_column(row.values):
            continue
        text = str(value).strip().casefold()
        if text in BAD_LABELS or (name != "label" and _BOOLEANS.get(text) is False):
            row.report(
                f"bad {name}",
                f'"{name}" is {text}, which marks a reply to avoid, so this row and others like it are not trained on. '
                f"To choose the rows yourself, set data.filters.{name}.",
            )
            return True
        if name == "label" and text in ("0", "0.0", "-1", "no", "negative"):  # could also be a class label
            row.report(
                "label",
                f'"label" is {text}, and the row is trained on. If that marks a bad reply, set data.filters.label.',
            )
        elif name == "weight" and text not in _BOOLEANS:
            row.report("weight", 'the column "weight" is not used, unless it is 0: all other rows count the same.')
    return False


def conversations_of(row: Row, filtered: Collection[str] = ()) -> tuple[Conversation, ...]:
    """One conversation, or the chosen and the rejected. `filtered` are the columns that the user filters on."""
    values = row.values
    if isinstance(request := values.get("input"), dict) and "messages" in request:  # OpenAI's preference layout
        row = replace(row, values=(values := {**values, **request, "input": None}))
    ignored, unused = [*TOOLS, *filtered], [*UNUSED]
    if _rejected_column(values) or has_value(values.get("chosen")):
        name, start, sides = _pair(values)
    else:
        name, start, sides = _single(row)
        unused += filter(_PREFERENCE.search, values)

    if name and start:
        start = with_columns(row, name, start, ignored=[*ignored, *CHOICE_COLUMNS], unused=unused)
        start = _with_choices(row, start, sides)
    else:  # a complete conversation gets only a system prompt from the other columns
        whole = with_columns(row, name, start + sides[0], added=SYSTEM_COLUMNS, ignored=ignored, unused=unused)
        start = whole[: len(whole) - len(sides[0])]
    tools = tools_of(values[column]) if (column := _first(values, TOOLS)) else []
    variables = template_kwargs(row)
    warn_of_other_images(row)
    return tuple(
        Conversation(with_images(row, start + side), _trained(row, start, side), tools, variables) for side in sides
    )


def _single(row: Row) -> Parts:
    values = row.values
    if name := _first(values, CONVERSATION_COLUMNS):
        messages = _conversation(values[name])
        is_unanswered = messages[-1].role == "user" or all(message.role != "assistant" for message in messages)
        if (reply := _first(values, REPLIES[:3])) and is_unanswered:
            return name, messages, [_turns(values[reply], "assistant")]
        return name, [], [messages]
    if values.keys().isdisjoint(PROMPTS) and (messages := transcript_in(values.get("text")) or []):
        return "text", [], [messages]
    name = _required(values, PROMPTS)
    start, replies = _turns(values[name], "user"), _turns(values[_required(values, REPLIES)], "assistant")
    if start[-1].role == replies[0].role == "assistant" and is_prefill(start[-1]):
        replies[0]["content"] = start.pop().content + replies[0].content
    return name, start, [replies]


def _pair(values: Mapping[str, Any]) -> Parts:
    """Split a preference row into its prompt, and the chosen and rejected replies. Each may repeat the prompt."""
    # ms-swift's layout has no chosen column: the usual reply column is the chosen one.
    name = next((name for name in CHOSEN if name in values), None) or _first(values, (*REPLIES, *CONVERSATION_COLUMNS))
    names = _required(values, [name or "chosen"]), _required(values, [_rejected_column(values) or "rejected"])
    chosen, rejected = (transcript_in(values[name]) or _turns(values[name], "assistant") for name in names)
    if chosen == rejected:
        raise InvalidRow('"{}" and "{}" are the same.'.format(*names))
    if chosen[0].role != "assistant" == rejected[0].role and chosen[-1].role == "assistant":
        rejected = chosen[:-1] + rejected
    shared = next((index for index, (one, other) in enumerate(zip(chosen, rejected, strict=False)) if one != other), 0)
    if any(message.role == "user" for message in chosen[:shared]):
        return "", chosen[:shared], [chosen[shared:], rejected[shared:]]
    if not all(side[0].role == "assistant" for side in (chosen, rejected)):
        raise InvalidRow('"{}" and "{}" must have the same prompt, and then differ in a reply.'.format(*names))
    if name := _first(values, CONVERSATION_COLUMNS):
        prompt = _conversation(values[name])
    else:
        prompt = _turns(values[name := _required(values, PROMPTS)], "user")
    return name, prompt[:-1] if prompt[-1:] == chosen else prompt, [chosen, rejected]


def _rejected_column(values: Mapping[str, Any]) -> str | None:
    """The column with the rejected reply. A number or boolean counts as a reply only in "rejected" itself."""
    for name in sorted(values.keys() & REJECTED, key=REJECTED.index):
        value = values[name]
        is_reply = isinstance(value, list | dict) or (isinstance(value, str) and value.casefold() not in _BOOLEANS)
        if has_value(value) and (is_reply or name == "rejected"):
            return name
    return None


def _with_choices(row: Row, start: list[Message], sides: list[list[Message]]) -> list[Message]:
    """Append any choices to the prompt. A reply that is the index of a choice is replaced by its letter."""
    if row.values.keys().isdisjoint(CHOICE_COLUMNS) or not any(message.role == "user" for message in start):
        return start
    reply = sides[0][0]
    prompt, answers = with_choices(row, start, [reply.content.strip()], is_graded=False)
    if len(sides) == 1 and row.answer_style.startswith("index"):
        reply["content"] = answers[0]
    return as_messages(prompt)


def _conversation(value: Any) -> list[Message]:
    """Parse a column that must hold messages. A list of plain strings (LIMA) alternates user and assistant."""
    if isinstance(texts := listed(value), list) and all(isinstance(text, str) for text in texts):
        value = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    if messages := transcript_in(value) or messages_in(listed(value)):
        return messages
    raise InvalidRow(f'{value!r:.60} is not a list of messages like [{{"role": "user", "content": "Hi"}}].')


def _turns(value: Any, role: str) -> list[Message]:
    """Parse a cell that holds messages, one message, or the text of one message with this `role`."""
    return messages_in(value) or messages_in([{"role": role, "content": value}]) or []


def _trained(row: Row, start: list[Message], rest: list[Message]) -> list[int]:
    """The indices of the assistant messages to train on. A greeting before the first user message is skipped."""
    messages = start + rest
    replies = [index for index, message in enumerate(rest, len(start)) if message.role == "assistant"]
    if not replies:
        raise InvalidRow("the conversation has no assistant turn, so there is nothing to learn from it.")
    first_user = next((index for index, message in enumerate(messages) if message.role == "user"), len(messages))
    trained = [index for index in replies if index > first_user and _is_trained(row, index + 1, messages[index])]
    if not trained:
        raise InvalidRow("the conversation has no assistant turn that follows a user's and is marked to be trained on.")
    for index in trained:
        if not messages[index].content.strip() and not messages[index].tool_calls:
            raise InvalidRow(f"message {index + 1} is from the assistant, and has no content and no tool call.")
    return trained


def _is_trained(row: Row, number: int, message: Message) -> bool:
    trained = True
    for key in message.keys() & {*MESSAGE_FLAGS, *UNCLEAR_MESSAGE_FLAGS, "masked"}:
        flag = _BOOLEANS.get(str(message[key]).casefold())
        remedy = 'Give "weight": 1, or 0 for a reply that is not trained on.'
        if flag is None and key == "weight":
            raise InvalidRow(f"message {number} has the weight {message[key]!r:.20}. {remedy}")
        if flag is None or key in UNCLEAR_MESSAGE_FLAGS:
            row.report(
                f"flag {key}", f'message {number} has "{key}": {message[key]!r:.20}, which is not used. {remedy}'
            )
        elif flag == (key == "masked"):
            trained = False
    return trained


def _first(values: Mapping[str, Any], names: Sequence[str]) -> str | None:
    return next((name for name in names if has_value(values.get(name))), None)


def _required(values: Mapping[str, Any], names: Sequence[str]) -> str:
    """The first of these columns that the row has. If it is empty, falling back to the next would mix data kinds."""
    name = next((name for name in names if name in values), None)
    if name and has_value(values[name]):
        return name
    if name := name or next((name for name in CONVERSATION_COLUMNS if name in values), None):
        raise InvalidRow(f'the column "{name}" is empty.')
    raise InvalidRow(
        f'there is no column "{names[0]}", only {", ".join(values):.300}. Give each row "messages", '
        'or "prompt" and "completion", or "prompt", "chosen" and "rejected".'
    )


def _strip_padding(value: Any, trim: bool) -> Any:
    if isinstance(value, dict):
        return {key: _strip_padding(item, trim) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_strip_padding(item, trim) for item in value]
    return value.strip() if trim and isinstance(value, str) else value
