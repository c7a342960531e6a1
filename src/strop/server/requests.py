"""The request bodies of the routes that sample and tokenize, in OpenAI's and vLLM's formats."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, NotRequired, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from typing_extensions import TypedDict  # pydantic cannot read the one in `typing` before Python 3.12

from strop.chat.reply import ParseOptions
from strop.core.images import MAX_IMAGES, is_image_part
from strop.core.message import image_parts
from strop.core.sampler import SamplingParams, Structure, derive_seed
from strop.server.errors import ApiError
from strop.server.images import DataUrl

_T = TypeVar("_T")
Items = Annotated[list[_T], Field(fail_fast=True)]  # an error for each of a million items would take seconds
TokenIds = Items[Annotated[int, Field(ge=0, lt=2**31, strict=True)]]

# OpenAI and vLLM fields that strop does not implement. Each is accepted only if empty, or with the value given here.
UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(
        "allowed_token_ids audio bad_words chat_template content_parts documents echo features functions "
        "guided_choice guided_grammar guided_json guided_regex logit_bias logits_processors logprob_token_ids "
        "prompt_embeds prompt_logprobs structural_tag structured_outputs suffix thinking_token_budget "
        "truncate_prompt_tokens use_beam_search web_search_options".split()
    ),
    "best_of": 1,
    "modalities": ["text"],
    "output_mode": "tokens",
    "response_format": {"type": "text"},
}


def without_nulls(values: Any) -> Any:
    return {key: value for key, value in values.items() if value is not None} if isinstance(values, dict) else values


def of_type(*supported: str, default: str | None = None) -> BeforeValidator:
    """Refuse an object of any other `type` by name. This is how hosted tools, audio and files are refused."""

    def check(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        value = {"type": default} | without_nulls(value)
        if value["type"] not in supported:
            raise ValueError(f"the type {json.dumps(value['type']):.80} is not supported. Use {' or '.join(supported)}")
        return value

    return BeforeValidator(check)


class Body(BaseModel):
    """The base of all request bodies. Unknown fields are ignored, and null means the same as a missing field."""

    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True)
    unsupported: ClassVar[dict[str, Any]] = UNSUPPORTED

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, values: Any) -> Any:
        values = without_nulls(values)
        for name in cls.unsupported.keys() & values if isinstance(values, dict) else ():
            value = values[name]
            if value is not False and value not in ("", [], {}, cls.unsupported[name]):
                raise ApiError(400, f'"{name}" is not supported. Leave it out.', name)
        return values


MAX_CHOICES = 256

TopCount = Annotated[int, Field(ge=0, le=20)]
StopString = Annotated[str, Field(max_length=1024)]


class SamplingFields(Body):
    """The model's generation config is never applied, so the defaults sample from the unmodified distribution."""

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int = Field(16, ge=1)
    """A reply also ends when the context is full."""
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0, le=1e6)
    """0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    """0 and -1 turn it off."""
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=1e-3, le=1e3)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=64)] = ""
    stop_token_ids: TokenIds = Field([], max_length=64)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: TopCount | None = None
    """How many top log-probabilities to return for each token. 0 returns only that of the sampled token."""

    @property
    def parsing(self) -> ParseOptions:
        stop = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        return ParseOptions(stop, self.include_stop_str_in_output, not self.skip_special_tokens)

    def params(self, index: int) -> SamplingParams:
        """The parameters for one of the `n` replies."""
        return SamplingParams(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=derive_seed(self.seed, index) if index and self.seed is not None else self.seed,
            stop=self.parsing.stop,
            stop_token_ids=tuple(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            min_tokens=self.min_tokens,
            top_logprobs=self.logprobs or 0,
        )


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class ImageUrl(TypedDict):
    url: DataUrl


class ImagePart(TypedDict):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)]


ContentPart = Annotated[TextPart | ImagePart, Field(discriminator="type"), of_type("text", "image_url")]


def text_part(text: str) -> TextPart:
    return {"type": "text", "text": text}


def image_part(url: str) -> ImagePart:
    return {"type": "image_url", "image_url": {"url": url}}


def content_of(parts: Iterable[Mapping[str, Any]], separator: str = "\n") -> str | list[Mapping[str, Any]]:
    """A message's content, with neighbouring texts joined as vLLM joins them. Without images, it is a string."""
    content: list[Mapping[str, Any]] = []
    for are_images, run in groupby(parts, is_image_part):
        if are_images:
            content += run
        else:
            content.append(text_part(separator.join(part["text"] for part in run)))
    return content if any(map(is_image_part, content)) else "".join(part["text"] for part in content)


class CalledFunction(TypedDict):
    name: str
    arguments: NotRequired[str | dict[str, Any] | None]


class ToolCall(TypedDict):
    id: NotRequired[str | None]
    type: NotRequired[Literal["function"] | None]
    function: CalledFunction


class ChatMessage(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[str | Items[ContentPart] | None]
    name: NotRequired[str | None]
    reasoning: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]
    tool_calls: NotRequired[Items[ToolCall] | None]
    tool_call_id: NotRequired[str | None]


class Function(TypedDict):
    name: Annotated[str, Field(min_length=1)]
    description: NotRequired[str]
    parameters: NotRequired[dict[str, Any]]
    strict: NotRequired[bool]


class Tool(TypedDict):
    type: Literal["function"]
    function: Annotated[Function, BeforeValidator(without_nulls)]


class Conversation(Body):
    messages: Items[ChatMessage] = Field(min_length=1)
    tools: Items[Tool] = Field([])
    chat_template_kwargs: dict[str, Any] = Field({})
    """Variables for the chat template, such as `enable_thinking`."""
    reasoning_effort: str | None = None
    """Given to the chat template as a variable."""
    continue_final_message: bool = False
    """Continue the last message, which must be the assistant's, instead of starting a new one."""

    @model_validator(mode="after")
    def _can_continue(self) -> Self:
        last = self.messages[-1]
        if self.continue_final_message and (last["role"] != "assistant" or last.get("tool_calls")):
            raise ValueError("continue_final_message needs a last message that is the assistant's, without tool calls")
        return self

    @model_validator(mode="after")
    def _assistant_has_no_images(self) -> Self:
        if image_parts(message for message in self.messages if message["role"] == "assistant"):
            raise ValueError("an image cannot be in a message of the assistant")
        return self

    @property
    def history(self) -> list[dict[str, Any]]:
        messages = [without_nulls(message) for message in self.messages]
        for message in messages:
            if message["role"] == "developer":
                message["role"] = "system"
            if isinstance(parts := message.get("content"), list):
                message["content"] = content_of(parts)
        return messages

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        """The tools as the prompt shows them."""
        functions = ({key: value for key, value in tool["function"].items() if key != "strict"} for tool in self.tools)
        return [{"type": "function", "function": function} for function in functions]

    @property
    def variables(self) -> dict[str, Any]:
        return without_nulls({"reasoning_effort": self.reasoning_effort}) | self.chat_template_kwargs


UNLIMITED = 2**31


class StreamOptions(Body):
    include_usage: bool = False


class ResponseOptions(Body):
    model: str = ""
    """Any name is accepted. The response names the served model."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    """Write tokens as `token_id:N` in log-probabilities. This implies `return_token_ids`."""

    @property
    def wants_ids(self) -> bool:
        return self.return_token_ids or self.return_tokens_as_token_ids


class PromptImage(TypedDict):
    """Tokens `start` to `end` (exclusive) of the prompt run from the image's first placeholder to its last."""

    url: DataUrl
    start: int
    end: int


class CompletionRequest(SamplingFields, ResponseOptions):
    unsupported: ClassVar = {name: value for name, value in UNSUPPORTED.items() if name != "prompt_logprobs"}

    prompt: str | TokenIds | Items[str] | Items[TokenIds]
    add_special_tokens: bool = True
    prompt_logprobs: TopCount | None = None
    """Return each prompt token's log-probability at temperature 1, with this many top log-probabilities."""
    return_kept: bool = False
    """Return `kept_token_ids`: for each token, those that top_p, top_k or min_p left to draw it from."""
    routed_experts_prompt_start: int | None = Field(None, ge=0)
    """For a mixture of experts, return `routed_experts` from this position of the prompt on."""
    structure: Structure | None = None
    """Structured output for a prompt that a chat template rendered. It adds `allowed_tokens` to the response."""
    images: Items[PromptImage] = Field([], max_length=MAX_IMAGES)
    """The images of a prompt that is one list of token ids, in order. The response counts them in `image_count`."""

    @model_validator(mode="after")
    def _images_have_tokens(self) -> Self:
        if self.images and not (self.prompt and isinstance(self.prompt[0], int)):
            raise ValueError("images need a prompt that is one list of token ids")
        return self

    def params(self, index: int) -> SamplingParams:
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError(400, '"prompt_logprobs" cannot be streamed. Leave out one of them.', "prompt_logprobs")
        if self.return_kept and not (self.temperature >= 0.01 and (self.top_p < 1 or self.top_k > 0 or self.min_p)):
            raise ApiError(400, '"return_kept" needs top_p, top_k or min_p, and a temperature.', "return_kept")
        return replace(
            super().params(index),
            prompt_logprobs=self.prompt_logprobs,
            return_kept=self.return_kept,
            routing_start=self.routed_experts_prompt_start,
            structure=self.structure,
        )


class GenerateRequest(ResponseOptions):
    token_ids: TokenIds
    sampling_params: SamplingFields = SamplingFields()


class NamedSchema(TypedDict):
    schema: NotRequired[dict[str, Any] | None]


class ResponseFormat(TypedDict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NotRequired[NamedSchema | None]


class ChatRequest(Conversation, SamplingFields, ResponseOptions):
    unsupported = {name: value for name, value in UNSUPPORTED.items() if name != "response_format"}
    unsupported |= {"function_call": "none"}

    response_format: ResponseFormat = ResponseFormat(type="text")
    """The answer is any JSON object, or JSON that fits `json_schema.schema`."""
    max_tokens: int = Field(UNLIMITED, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    """Takes precedence over `max_tokens`."""
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    """"none" leaves the tools out of the prompt. "required" and a named tool force a tool call."""
    parallel_tool_calls: bool = True
    """If false, a reply ends after its first call."""
    add_generation_prompt: bool = True
    """It can be false only with `continue_final_message`."""

    @model_validator(mode="after")
    def _has_one_start(self) -> Self:
        if not (self.add_generation_prompt or self.continue_final_message):
            raise ValueError("add_generation_prompt can be false only with continue_final_message")
        if self.continue_final_message and self.tool_choice not in ("auto", "none"):
            raise ValueError('with continue_final_message, tool_choice must be "auto" or "none"')
        return self

    @property
    def parsing(self) -> ParseOptions:
        return replace(super().parsing, one_call=bool(self.offered_tools) and not self.parallel_tool_calls)

    def params(self, index: int) -> SamplingParams:
        max_tokens = self.max_completion_tokens or self.max_tokens
        top_logprobs = self.top_logprobs if self.logprobs else 0
        return replace(
            super().params(index), max_tokens=max_tokens, top_logprobs=top_logprobs, structure=self.structure
        )

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else super().offered_tools

    @property
    def structure(self) -> Structure | None:
        kind = self.response_format["type"]
        schema = {"type": "object"} if kind == "json_object" else None
        if kind == "json_schema" and (schema := (self.response_format.get("json_schema") or {}).get("schema")) is None:
            raise ApiError(400, 'A response_format of "json_schema" needs json_schema.schema.', "response_format")
        functions = [] if self.tool_choice == "none" else [tool["function"] for tool in self.tools]
        strict = tuple(function["name"] for function in functions if function.get("strict"))
        if schema is None and not strict and not self._must_call:
            return None
        tools = {function["name"]: function.get("parameters", {}) for function in functions}
        one_call = not (self.parallel_tool_calls and isinstance(self.tool_choice, str))
        return Structure(schema, tools, tuple(self._must_call), strict, one_call)

    @property
    def _must_call(self) -> list[str]:
        """The names of the tools of which the reply must call one. Empty if no call is forced."""
        if self.tool_choice in ("auto", "none"):
            return []
        names = [tool["function"]["name"] for tool in self.tools]
        if not isinstance(self.tool_choice, str):
            names = [name for name in names if name == self.tool_choice["function"]["name"]]
        if not names:
            raise ApiError(400, "tool_choice asks for a call to a tool that is not in tools.", "tool_choice")
        return names


class ChatTokensRequest(ChatRequest):
    tokens: TokenIds
    """The prompt's token ids, which are used instead of rendering the messages."""


class TokenizeText(Body):
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(Conversation):
    add_generation_prompt: bool = True


class DetokenizeRequest(Body):
    tokens: TokenIds
