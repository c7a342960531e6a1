"""A sampled turn, and how the next turn's prompt is built from the token ids of earlier ones."""

import re
import secrets
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from strop.chat.codec import Codec
from strop.chat.formats import ToolSchemas
from strop.chat.images import check_image_count
from strop.chat.reply import Reply, parse_reply, split_reasoning
from strop.chat.template import Template, Variables
from strop.core.errors import UsageError
from strop.core.images import ImageSpan
from strop.core.message import Message
from strop.core.sampler import Completion

_PLACEHOLDER = secrets.token_hex(12)
CHECKED_REPLIES = {2, *(4**power for power in range(16))}  # rare enough that their total cost is linear in the turns


@dataclass(frozen=True)
class IncrementalRenderer:
    """Renders only the newest messages after the first prompt, so that a turn's cost does not grow with the history.

    Most templates render a turn the same way after any history. That is checked against a full render at the 1st, 2nd,
    4th, 16th, 64th... reply with tool calls (counted by `calls`), and likewise for replies without (`answers`).
    """

    messages: Sequence[Message]
    text: str
    calls: int = 0
    answers: int = 0

    def added_text(
        self, template: Template, added: Sequence[Message], tools: ToolSchemas, variables: Variables | None
    ) -> str | None:
        """The rendered text of the added messages, or None if adding them changes the first prompt."""
        try:
            text = template.render([*self.messages, *added], tools, variables)
        except UsageError:  # the template may reject a history with turns left out
            return None
        return text.removeprefix(self.text) if text.startswith(self.text) else None

    def after(self, reply: Message) -> tuple[Self, bool]:
        """Count this reply. Also returns whether a check against a full render is due."""
        if reply.tool_calls:
            return replace(self, calls=self.calls + 1), self.calls + 1 in CHECKED_REPLIES
        return replace(self, answers=self.answers + 1), self.answers + 1 in CHECKED_REPLIES


class RenderedHistory(NamedTuple):
    """A history as messages, text and token ids. `turns` are the model's own replies, by index in the whole history.

    `text` is the template's output, with a placeholder for the content of each of those replies.
    """

    messages: list[Message]
    turns: Mapping[int, "Turn"]
    text: str
    token_ids: "array[int]"  # the garbage collector would scan every item of a list


@dataclass(eq=False)
class Context:
    """The model's input for one turn: the turn that it `follows`, if any, and what was `added` after that turn.

    The last `prefix_length` token ids are a prefill or the start of a forced tool call, and are not in the text.
    `images` are those of the whole input.
    """

    added: RenderedHistory
    tools: ToolSchemas
    prefix_length: int = 0
    follows: "Turn | None" = None
    renderer: IncrementalRenderer | None = None
    images: tuple[ImageSpan, ...] = ()

    @cached_property
    def whole(self) -> RenderedHistory:
        chain = [self]
        while follows := chain[-1].follows:
            chain.append(follows.context)
        messages: list[Message] = []
        turns: dict[int, Turn] = {}
        token_ids = array("i")
        for context in reversed(chain):
            if follows := context.follows:
                messages.append(follows.reply.message)
                token_ids.extend(follows.completion.token_ids)
            messages += context.added.messages
            turns |= context.added.turns
            token_ids += context.added.token_ids
        return RenderedHistory(messages, turns, "".join(context.added.text for context in reversed(chain)), token_ids)


@dataclass(frozen=True, eq=False)
class Turn:
    """One sampled reply with its input. `clipped` means that the reply omits sampled text, such as a stop string."""

    number: int
    context: Context
    completion: Completion
    reply: Reply
    clipped: bool = False

    @property
    def placeholder(self) -> str:
        return f"{_PLACEHOLDER}x{self.number}x"

    @property
    def reply_ids(self) -> list[int]:
        """The token ids of the whole reply: the prefilled ones, then the sampled ones."""
        given = self.context.added.token_ids
        return [*given[len(given) - self.context.prefix_length :], *self.completion.token_ids]

    @cached_property
    def with_placeholder(self) -> Message:
        """The reply with a placeholder for its content. Surrounding white space stays, for the template to trim."""
        text, content = self.reply.text, self.reply.content.strip()
        if content or not self.reply.tool_calls:
            start = text.rindex(content)
            text = text[:start] + self.placeholder + text[start + len(content) :]
        return Message(self.reply.message, content=text)

    def is_extended_by(self, messages: Sequence[Message], turns: Mapping[int, "Turn"]) -> bool:
        """Whether the messages are this turn's history, this turn's reply, and then only user or tool messages."""
        index = len(self.context.whole.messages)
        return (
            len(messages) > index + 1
            and messages[:index] == self.context.whole.messages
            and turns == {**self.context.whole.turns, index: self}
            and all(message.role != "assistant" for message in messages[index + 1 :])
        )


class History(NamedTuple):
    """`turns` are the model's own replies, by index in `messages`. `latest` is the turn that the messages extend."""

    messages: list[Message]
    turns: dict[int, Turn]
    latest: Turn | None


def build_context(
    template: Template,
    history: History,
    tools: ToolSchemas,
    variables: Variables | None,
    prefix_ids: Sequence[int],
) -> Context:
    """Reuse the token ids up to the latest turn that the template has not rewritten, and encode only the rest."""
    messages, turns, latest = history
    text, renderer = _render(template, history, tools, variables)
    kept = array("i")
    rest, follows, known, images = text, None, 0, tuple[ImageSpan, ...]()
    for index in sorted(turns, reverse=True):
        if (after := _text_after(turn := turns[index], text, template)) is not None:
            kept, rest = turn.context.whole.token_ids + array("i", turn.completion.token_ids), after
            follows, known, images = latest if turn is latest else None, index, turn.context.images
            break
    start = len(kept)  # the model may have sampled a placeholder token before here
    _extend(kept, rest, turns, template.codec)
    images += template.image_spans(messages[known:], kept, start)
    check_image_count(len(images))
    kept.extend(prefix_ids)
    added = whole = RenderedHistory(messages, turns, text, kept)
    if follows:
        before = follows.context.whole
        index, count = len(before.messages), len(before.token_ids) + len(follows.completion.token_ids)
        added = RenderedHistory(messages[index + 1 :], {index: follows}, text[len(before.text) :], kept[count:])
        del follows.context.whole  # caching it for every turn would take memory quadratic in the number of turns
    context = Context(added, tools, len(prefix_ids), follows, renderer, images)
    context.whole = whole  # fill the cache
    return context


def _render(
    template: Template, history: History, tools: ToolSchemas, variables: Variables | None
) -> tuple[str, IncrementalRenderer | None]:
    """Render the history, incrementally if possible. Also returns the incremental renderer for the next turn."""
    messages, turns, latest = history

    def whole() -> str:
        shown = [turns[index].with_placeholder if index in turns else message for index, message in enumerate(messages)]
        return template.render(shown, tools, variables)

    if not turns:
        text = template.render_prompt(messages, tools, variables)
        return text, IncrementalRenderer(messages, text)
    # A template may keep the reasoning of a turn at first, and drop it some turns later.
    if not latest or not latest.context.renderer or latest.reply.thought is not None:
        return whole(), None
    reply, before = latest.with_placeholder, latest.context.whole
    renderer, check = latest.context.renderer.after(reply)
    added = renderer.added_text(template, [reply, *messages[len(before.messages) + 1 :]], tools, variables)
    if added is None:
        return whole(), None
    text = before.text + added
    if check and len(turns) > 1 and (true_text := whole()) != text:  # with one turn, nothing was left out
        return true_text, None
    return text, renderer


def _text_after(turn: Turn, text: str, template: Template) -> str | None:
    """The part of `text` after the turn, or None if the template rewrote the turn or anything before it.

    A change in spacing, or in how a call's arguments are written, does not count: the sampled tokens are kept.
    """
    if turn.clipped or not text.startswith(before := turn.context.whole.text):
        return None
    text = text[len(before) :]
    if end := template.end_token(turn.completion.token_ids):
        rendered, found, after = text.partition(end)
    elif calls := turn.reply.tool_calls:  # sampling stopped at a tool call, which must be closed to be reused
        index = template.format.end_of_calls(text, turn.context.tools, len(calls))
        closed = re.search(rf"(?:{template.format.closing})\s*\Z", template.codec.decode(turn.reply_ids))
        rendered, found, after = text[:index], closed[0] if closed else "", text[index:]
    else:
        rendered, found, after = text.partition(turn.placeholder)
        rendered += found
        after = after.removeprefix(turn.with_placeholder.content.partition(turn.placeholder)[2])
    tail = before.rstrip()[-len(template.format.reasoning_tags[0]) :]  # the prompt may end with the opening tag
    shown = parse_reply(rendered, tail, turn.context.tools, template.format, template.codec)
    reasoning, content = split_reasoning(turn.with_placeholder.content)
    same = (
        shown.thought == (reasoning and reasoning.strip())
        and shown.content.strip() == content.strip()
        and len(shown.tool_calls) == len(turn.reply.tool_calls)
    )
    return after if found and same else None


def _extend(token_ids: "array[int]", text: str, turns: Mapping[int, Turn], codec: Codec) -> None:
    """Append the token ids of `text`, filling each placeholder with the ids that were sampled for it."""

    def encode(text: str) -> list[int]:
        return codec.encode_after(token_ids[-1], text) if token_ids else codec.encode(text)

    pending, *pieces = re.split(rf"{_PLACEHOLDER}x(\d+)x", text)
    by_number = {turn.number: turn for turn in turns.values()} if pieces else {}
    for number, following in zip(pieces[0::2], pieces[1::2], strict=True):
        before, sampled, after = _sampled_content(by_number[int(number)], codec)
        pending += codec.marked(before)
        if sampled:
            token_ids.fromlist(encode(pending) + sampled)
            pending = ""
        pending += codec.marked(after) + following
    token_ids.fromlist(encode(pending))


def _sampled_content(turn: Turn, codec: Codec) -> tuple[str, list[int], str]:
    """Split a reply's content into leading text, the sampled tokens that lie wholly inside it, and trailing text."""
    token_ids, content = turn.reply_ids, turn.reply.content.strip()
    if token_ids and token_ids[-1] in codec.controls:
        token_ids = token_ids[:-1]
    whole = codec.spelling(token_ids)
    start = whole.rfind(content)
    end = start + len(content)

    def spelled(count: int) -> str:
        return codec.spelling(token_ids[:count])

    counts = range(len(token_ids) + 1)
    first = bisect_left(counts, start, key=lambda count: len(spelled(count)))
    last = bisect_right(counts, end, key=lambda count: len(spelled(count))) - 1
    head, through, sampled = spelled(first), spelled(last), token_ids[first:last]
    whole_characters = whole.startswith(head) and whole.startswith(through)
    if start < 0 or not sampled or not whole_characters or not codec.controls.keys().isdisjoint(sampled):
        return content, [], ""
    return whole[start : len(head)], sampled, whole[len(through) : end]
