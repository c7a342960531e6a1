"""The response bodies, for the OpenAPI page."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from strop.server.requests import ToolCall

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class WeightVersion(TypedDict):
    """Tokens `start` to `end` (exclusive) of the reply came from the weights with this version."""

    version: str
    start: int
    end: int


class TokenLogprob(TypedDict):
    token: str
    token_id: int
    logprob: float
    bytes: list[int]


class SampledToken(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(TypedDict):
    content: list[SampledToken]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class PromptLogprob(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]


class _Choice(TypedDict):
    index: int
    finish_reason: FinishReason
    token_ids: list[int] | None


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_logprobs: list[dict[str, PromptLogprob] | None] | None
    prompt_token_ids: list[int] | None
    kept_token_ids: list[list[int]] | None
    allowed_tokens: list[str | int] | None
    routed_experts: str | None
    image_count: int
    weight_versions: list[WeightVersion]


class GenerateChoice(_Choice):
    logprobs: ChatLogprobs | None
    weight_versions: list[WeightVersion]


class _Response(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: Usage


class ChatResponse(_Response):
    choices: list[ChatChoice]
    prompt_token_ids: list[int] | None


class CompletionResponse(_Response):
    choices: list[CompletionChoice]


class GenerateResponse(TypedDict):
    request_id: str
    model: str
    choices: list[GenerateChoice]
    prompt_token_ids: list[int]
    usage: Usage


class ResponsesResponse(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    output: list[dict[str, Any]]
    usage: dict[str, Any]


class MessagesResponse(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[dict[str, Any]]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: dict[str, int]


class TokenCount(TypedDict):
    input_tokens: int


class TokenizeResponse(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: int | str


class ErrorResponse(TypedDict):
    error: ErrorDetail


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: dict[str, Any]


ANTHROPIC_ERRORS: dict[int | str, dict[str, Any]] = {"4XX": {"model": AnthropicError}}


def whole_or_streamed(model: type) -> dict[int | str, dict[str, Any]]:
    description = "The replies. With `stream`, server-sent events with their deltas."
    return {200: {"model": model, "description": description, "content": {"text/event-stream": {}}}}
