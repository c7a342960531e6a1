"""The chat back end for a source that returns text without token ids: an API endpoint, or a script."""

import copy
from array import array
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from strop.chat.chat import TurnRequest
from strop.chat.formats import ToolSchemas
from strop.chat.reply import Reply, split_reasoning
from strop.chat.turn import Context, RenderedHistory, Turn
from strop.core.message import Message, as_messages
from strop.core.sampler import Completion, SamplingParams
from strop.core.task import Task
from strop.core.trace import Trace, add_node, node_of

UNKNOWN_TOKEN = -1


class Prefill(Message):
    """A last message that the model is to continue. The response includes its text."""


@dataclass(frozen=True)
class Response:
    """`text` holds any reasoning as `<think>…</think>`. `tokens` is the reply's length, or 0 if that is unknown."""

    text: str
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    tokens: int = 0
    cut_off: bool = False


@dataclass
class TextBackend:
    """Its traces can be scored but not trained on: every token is `UNKNOWN_TOKEN`, and only their count is real."""

    respond: Callable[[Sequence[Message], ToolSchemas, SamplingParams], Awaitable[Response]]
    has_token_ids = False
    takes_images = True  # an endpoint decides for itself

    def split_rendered(self, message: Message) -> None:
        """There is no chat template here, so every message is sent as it is."""

    def build_context(self, task: Task, request: TurnRequest) -> Context:
        return Context(RenderedHistory(copy.deepcopy(as_messages(request.history)), {}, "", array("i")), request.tools)

    async def sample(self, request: TurnRequest, context: Context) -> Turn:
        prefill = [Prefill(request.prefill)] if request.prefill else []
        response = await self.respond([*context.whole.messages, *prefill], request.tools, request.params)
        token_ids, logprobs = [UNKNOWN_TOKEN] * response.tokens, [0.0] * response.tokens
        completion = Completion(token_ids, logprobs, finish_reason="length" if response.cut_off else "stop")
        reply = Reply(response.text, *split_reasoning(response.text), response.tool_calls)
        return Turn(request.number, context, completion, reply)

    def record(self, trace: Trace, turn: Turn) -> None:
        parent = None
        for message in turn.context.whole.messages:
            same = [i for i, node in enumerate(trace.nodes) if node.parent == parent and node.message == message]
            parent = same[-1] if same else add_node(trace, node_of(parent, message))
        add_node(trace, node_of(parent, turn.reply.message, sampled=turn.completion))
