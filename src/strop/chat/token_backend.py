"""The chat back end that samples token ids, and reuses each reply's sampled ids in later prompts."""

import copy
import json
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from strop.chat.chat import TurnRequest, template_variables
from strop.chat.formats import arguments_of
from strop.chat.grammar import forced_ids
from strop.chat.prefill import prefill_ids, split_rendered
from strop.chat.reply import split_reasoning
from strop.chat.template import Template, Variables, reasoning_field
from strop.chat.turn import Context, History, Turn, build_context
from strop.core.errors import UsageError
from strop.core.images import source_of
from strop.core.message import Message, as_messages, image_parts
from strop.core.sampler import Sampler
from strop.core.task import Task
from strop.core.trace import Trace, add_node, graft, node_of


class TokenBackend:
    """A `ChatBackend` that records the exact token ids that were sampled, so its traces can be trained on."""

    has_token_ids = True

    def __init__(self, sampler: Sampler, template: Template) -> None:
        self._sampler, self._template = sampler, template
        self.takes_images = template.takes_images
        self._matcher = HistoryMatcher()
        self._nodes: dict[int, int] = {}  # from a turn's number to the index of its node in the trace

    def split_rendered(self, message: Message) -> tuple[Message, str] | None:
        return split_rendered(self._template, message)

    def build_context(self, task: Task, request: TurnRequest) -> Context:
        template, tools = self._template, request.tools
        variables: Variables = {**template_variables(task), **request.variables}
        history = self._matcher.restore(request.history)
        structure = request.params.structure
        prefix_ids = forced_ids(template, structure) or template.forced_call_ids(request.must_call, tools, variables)
        if request.prefill:
            if structure and structure.must_call:
                raise UsageError('A prefilled reply cannot be forced to be a tool call. Set tool_choice to "auto".')
            prefix_ids, variables = prefill_ids(template, history.messages, request.prefill, tools, variables)
        return build_context(template, history, tools, variables, prefix_ids)

    async def sample(self, request: TurnRequest, context: Context) -> Turn:
        prompt_ids, parsing, params = context.whole.token_ids, request.parsing, request.params
        if params.routing_start is not None:  # earlier turns hold the routing of all but their last token
            params = replace(params, routing_start=max(len(prompt_ids) - len(context.added.token_ids) - 1, 0))
        if params.structure:
            params = replace(params, structure=replace(params.structure, prefix_length=context.prefix_length))
        if context.images:
            params = replace(params, images=context.images)
        sampled = await self._sampler.sample(prompt_ids, params)
        parse = partial(self._template.parse_completion, prompt_ids, context.prefix_length, sampled, request.tools)
        completion, reply = parse(parsing, request.call_seed)
        clipped = bool(parsing.stop) and reply != parse(replace(parsing, stop=()), request.call_seed)[1]
        return Turn(request.number, context, completion, reply, clipped)

    def record(self, trace: Trace, turn: Turn) -> None:
        added, follows = turn.context.added, turn.context.follows
        parent = graft(trace, added.messages, added.token_ids, self._nodes[follows.number] if follows else None)
        node = node_of(parent, turn.reply.message, sampled=turn.completion, images=turn.context.images)
        self._nodes[turn.number] = add_node(trace, node)
        self._matcher.remember(turn)


class HistoryMatcher:
    """Finds the model's own replies in a history that a client sends back, so that they keep their sampled ids.

    An assistant message matches a turn if it has the same content after the same history. It still matches if the
    client stripped or nulled the content, moved or dropped the reasoning, re-serialised arguments, changed call ids or
    added keys.
    """

    def __init__(self) -> None:
        self._turns: defaultdict[tuple[Hashable, ...], list[Turn]] = defaultdict(list)
        self._unindexed: list[Turn] = []  # indexing a turn reads its whole history, and most chats need no index

    def remember(self, turn: Turn) -> None:
        self._unindexed.append(turn)

    def restore(self, history: Sequence[Mapping[str, Any]]) -> History:
        """Return a copy of the history, with each matched reply replaced by the message that was sampled."""
        if self._unindexed and (continued := _continued(self._unindexed[-1], history)):
            return continued
        messages = _copied(history)
        for turn in self._unindexed:
            self._turns[tuple(map(_match_key, [*turn.context.whole.messages, turn.reply.message]))].append(turn)
        self._unindexed.clear()
        turns = self._match(messages)
        restored = []
        call_ids: dict[str, str] = {}
        for index, message in enumerate(messages):
            if message.role == "assistant":
                original = turns[index].reply.message if index in turns else message
                call_ids = dict(zip(_call_ids(message), _call_ids(original), strict=True))
                message = original
            elif (call_id := str(message.get("tool_call_id"))) in call_ids and "tool_call_id" in message:
                message = Message(message, tool_call_id=call_ids[call_id])
            restored.append(message)
        latest = turns[max(turns)] if turns else None
        return History(restored, turns, latest if latest and latest.is_extended_by(restored, turns) else None)

    def _match(self, messages: Sequence[Message]) -> dict[int, Turn]:
        keys = tuple(map(_match_key, messages))
        turns: dict[int, Turn] = {}
        earlier: Mapping[int, Turn] = {}
        # Match from the last message backwards. If two replies have the same text, the later turn's history shows which
        # of them was used.
        for index in sorted({len(key) - 1 for key in self._turns if len(key) <= len(keys)}, reverse=True):
            message = messages[index]
            reasoning = (split_reasoning(message.content)[0] or reasoning_field(message)).strip()
            similar = [
                turn for turn in self._turns.get(keys[: index + 1], ()) if reasoning in ("", _reasoning_of(turn))
            ]
            exact = [turn for turn in similar if _call_ids(turn.reply.message) == _call_ids(message)]
            if similar:
                turns[index] = earlier[index] if earlier.get(index) in similar else (exact or similar)[-1]
                earlier = turns[index].context.whole.turns
        return turns


def _continued(turn: Turn, history: Sequence[Mapping[str, Any]]) -> History | None:
    """The fast path of `restore`: the history is exactly this turn's, followed by user or tool messages."""
    known = [*turn.context.whole.messages, turn.reply.message]
    if not isinstance(history, list) or history[: len(known)] != known:
        return None
    added = _copied(history[len(known) :])
    if any(message.role == "assistant" for message in added):
        return None
    return History(known + added, {**turn.context.whole.turns, len(known) - 1: turn}, turn if added else None)


def _copied(history: Sequence[Mapping[str, Any]]) -> list[Message]:
    return [
        message if all(isinstance(value, str) for value in message.values()) else copy.deepcopy(message)
        for message in as_messages(history)
    ]


def _match_key(message: Message) -> Hashable:
    try:
        if message.role != "assistant":
            return message.role, message.content, *(str(source_of(part)) for part in image_parts([message]))
        return split_reasoning(message.content)[1].strip(), tuple(_call_key(call) for call in message.tool_calls)
    except (AttributeError, KeyError, TypeError):
        raise UsageError(f"This message is not in OpenAI's format: {message!r:.200}.") from None


def _call_key(call: Mapping[str, Any]) -> Hashable:
    name, arguments = call["function"].get("name") or "", call["function"].get("arguments") or {}
    try:
        return str(name), json.dumps(arguments_of(arguments), sort_keys=True)
    except ValueError:
        return str(name), str(arguments).strip()


def _reasoning_of(turn: Turn) -> str:
    return (split_reasoning(turn.reply.text)[0] or "").strip()


def _call_ids(message: Message) -> list[str]:
    return [str(call.get("id")) for call in message.tool_calls]
