"""OpenAI's Responses API, translated to and from chat completions."""

import time
import uuid
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Response
from pydantic import BaseModel, Field

from strop.server.errors import ApiError
from strop.server.images import DataUrl
from strop.server.requests import (
    Body,
    ChatRequest,
    ImagePart,
    Items,
    TextPart,
    content_of,
    image_part,
    of_type,
    text_part,
)
from strop.server.responses import Json, RequestOutput
from strop.server.translation import ChatEndpoint, Part, TranslatedRequest, answer, function, joined


class TextContent(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str

    def part(self) -> TextPart:
        return text_part(self.text)


class ImageContent(BaseModel):
    type: Literal["input_image"]
    image_url: DataUrl = Field("", validate_default=True)  # so that a `file_id` gets the same advice as a link

    def part(self) -> ImagePart:
        return image_part(self.image_url)


_TEXT_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
Text = str | Items[Annotated[TextContent, of_type(*_TEXT_TYPES, default="input_text")]]
_ANY_TYPE = of_type(*_TEXT_TYPES, "input_image", default="input_text")
Content = str | Items[Annotated[TextContent | ImageContent, Field(discriminator="type"), _ANY_TYPE]]


def _for_chat(content: Content | Text, separator: str = "\n") -> Any:
    return content if isinstance(content, str) else content_of((each.part() for each in content), separator)


class MessageItem(BaseModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""

    def message(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": _for_chat(self.content, "" if role == "assistant" else "\n")}


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""

    def message(self) -> Json:
        return {"role": "assistant", "reasoning": _for_chat(self.content or self.summary)}


class FunctionCallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def message(self) -> Json:
        call = {"id": self.call_id, **function(self.name, arguments=self.arguments)}
        return {"role": "assistant", "tool_calls": [call]}


class FunctionOutputItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Content

    def message(self) -> Json:
        return {"role": "tool", "tool_call_id": self.call_id, "content": _for_chat(self.output)}


Item = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | FunctionOutputItem,
    Field(discriminator="type"),
    of_type("message", "reasoning", "function_call", "function_call_output", default="message"),
]


class FunctionTool(BaseModel):
    type: Literal["function"]
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def for_chat(self) -> Json:
        return function(**self.model_dump(exclude={"type"}, exclude_unset=True))


class TextOptions(Body):
    format: Annotated[dict[str, Any], of_type("text", "json_object", "json_schema")] = Field({"type": "text"})

    def for_chat(self) -> Json:
        kind, fields = self.format["type"], {key: value for key, value in self.format.items() if key != "type"}
        return {"type": kind, kind: fields} if kind == "json_schema" else {"type": kind}


class ReasoningOptions(Body):
    unsupported: ClassVar = {"mode": "standard", "experimental": None}

    effort: str | None = None
    """Given to the chat template as `reasoning_effort`."""


class ResponsesRequest(TranslatedRequest):
    unsupported: ClassVar = {
        **TranslatedRequest.unsupported,
        **dict.fromkeys(["background", "context_management", "conversation", "moderation", "prompt"]),
        "truncation": "disabled",
    }

    input: str | Items[Item] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    """Continue the conversation of a stored response, without its `instructions`."""
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Items[Annotated[FunctionTool, of_type("function")]] = Field([])
    tool_choice: Annotated[Literal["auto", "none", "required"] | FunctionTool, of_type("function")] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Items[str] = Field([])
    metadata: dict[str, Any] = Field({})

    @property
    def messages(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return [item.message() for item in self.input]

    def chat(self, history: list[Json]) -> ChatRequest:
        if (logprobs := "message.output_text.logprobs") in self.include:
            raise ApiError(400, f'include: "{logprobs}" is not supported. Use /v1/chat/completions.', "include")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (system or history):
            raise ApiError(400, "input is missing or empty. Give a text or a list of items.", "input")
        return self.chat_with(
            messages=joined(system + history, ("system", "assistant")),
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            max_completion_tokens=self.max_output_tokens,
            reasoning_effort=self.reasoning.effort,
            response_format=self.text.for_chat(),
        )


async def create_response(body: ResponsesRequest, endpoint: ChatEndpoint) -> Response:
    history = body.messages
    if previous := body.previous_response_id:
        history[:0] = endpoint.store.get(previous, 400, "previous_response_id", "previous_response_not_found")[
            "messages"
        ]

    def completed(response: Json) -> None:
        if body.store:
            reply = ResponsesRequest(input=response["output"]).messages
            endpoint.store.put(response["id"], {"messages": history + reply})

    return await answer(body.chat(history), endpoint, _ResponseWriter(body, endpoint, completed))


_ECHOED = {
    *"instructions max_output_tokens metadata parallel_tool_calls previous_response_id reasoning store".split(),
    *"temperature text tool_choice tools top_p".split(),
}
_CONTENT_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}


class _ResponseWriter:
    def __init__(self, body: ResponsesRequest, endpoint: ChatEndpoint, completed: Callable[[Json], None]) -> None:
        self._template, self._completed, self._numbers = endpoint.template, completed, count()
        self._items: list[Json] = []
        self.result: Json = {
            **body.model_dump(include=_ECHOED),
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": endpoint.model,
            "status": "in_progress",
            "output": self._items,
        }

    def begin(self, output: RequestOutput) -> Iterator[Json]:
        yield self._event("created", response=self.result)
        yield self._event("in_progress", response=self.result)

    def open(self, part: Part) -> Iterator[Json]:
        item: Json
        if part.kind == "call":
            prefix, item = "fc", {"type": "function_call", "call_id": part.call_id, "name": part.name, "arguments": ""}
        elif part.kind == "reasoning":
            prefix, item = "rs", {"type": "reasoning", "summary": [], "content": []}
        else:
            prefix, item = "msg", {"type": "message", "role": "assistant", "content": []}
        self._items.append(item | {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress"})
        yield self._item_event("output_item.added")
        if part.kind != "call":
            yield self._part_event("content_part.added", content_index=0, part=_content(Part(part.kind)))

    def extend(self, part: Part, text: str) -> Iterator[Json]:
        yield self._text_event(part, "delta", delta=text)

    def close(self, part: Part) -> Iterator[Json]:
        if part.kind == "call":
            self._items[-1] |= {"status": "completed", "arguments": part.text}
            yield self._text_event(part, "done", name=part.name, arguments=part.text)
        else:
            self._items[-1] |= {"status": "completed", "content": [_content(part)]}
            yield self._text_event(part, "done", text=part.text)
            yield self._part_event("content_part.done", content_index=0, part=_content(part))
        yield self._item_event("output_item.done")

    def end(self, output: RequestOutput) -> Iterator[Json]:
        if not self._items:  # an empty reply is still a turn of the conversation
            yield from self.open(Part("text"))
            yield from self.close(Part("text"))
        prompt, sampled = len(output.prompt_ids), len(output.completion.token_ids)
        self.result["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": sampled,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens(output.completion.token_ids)},
            "total_tokens": prompt + sampled,
        }
        self.result["status"] = "completed"
        if output.finish_reason == "length":
            self.result |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        self._completed(self.result)
        yield self._event(self.result["status"], response=self.result)

    def error(self, error: ApiError) -> Json:
        """The documented event has these fields at the top. OpenAI's SDK raises only if it finds them in `error`."""
        fields = {"code": str(error.code), "message": str(error), "param": error.param}
        return {"type": "error", "sequence_number": next(self._numbers), **fields, **error.body}

    def _reasoning_tokens(self, token_ids: list[int]) -> int:
        if self._items[0]["type"] != "reasoning":
            return 0
        closing, decode = self._template.format.reasoning_tags[1], self._template.codec.decode
        return bisect_left(range(len(token_ids)), True, key=lambda length: closing in decode(token_ids[:length]))

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, kind: str) -> Json:
        return self._event(kind, output_index=len(self._items) - 1, item=self._items[-1])

    def _part_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, output_index=len(self._items) - 1, item_id=self._items[-1]["id"], **fields)

    def _text_event(self, part: Part, stage: str, **fields: Any) -> Json:
        if part.kind == "call":
            return self._part_event(f"function_call_arguments.{stage}", **fields)
        logprobs: Json = {"logprobs": []} if part.kind == "text" else {}
        return self._part_event(f"{_CONTENT_TYPES[part.kind]}.{stage}", content_index=0, **logprobs, **fields)


def _content(part: Part) -> Json:
    content: Json = {"type": _CONTENT_TYPES[part.kind], "text": part.text}
    return content | {"annotations": [], "logprobs": []} if part.kind == "text" else content
