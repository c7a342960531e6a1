"""Anthropic's Messages API, translated to and from chat completions."""

import json
import uuid
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Response
from pydantic import BaseModel, Field

from strop.chat.formats import arguments_of
from strop.server.errors import ApiError
from strop.server.requests import (
    Body,
    ChatRequest,
    ImagePart,
    Items,
    StopString,
    TextPart,
    content_of,
    image_part,
    of_type,
    text_part,
)
from strop.server.responses import Json, RequestOutput
from strop.server.translation import (
    ChatEndpoint,
    ConversationStore,
    Part,
    TranslatedRequest,
    answer,
    function,
    joined,
)

# A call's `input` must be an object, so malformed arguments travel as text under this key, and come back unchanged.
INVALID_JSON = "INVALID_JSON"


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str

    def part(self) -> TextPart:
        return text_part(self.text)

    def message(self, role: str) -> Json:
        return {"role": role, "content": self.text}


class Base64Source(BaseModel):
    type: Literal["base64"]
    media_type: Literal["image/png", "image/jpeg", "image/webp", "image/gif"]
    data: str


class ImageBlock(BaseModel):
    type: Literal["image"]
    source: Annotated[Base64Source, of_type("base64")]

    def part(self) -> ImagePart:
        return image_part(f"data:{self.source.media_type};base64,{self.source.data}")

    def message(self, role: str) -> Json:
        return {"role": role, "content": [self.part()]}


Text = str | Items[Annotated[TextBlock, of_type("text")]]
Content = str | Items[Annotated[TextBlock | ImageBlock, Field(discriminator="type"), of_type("text", "image")]]


def _for_chat(content: Content | Text) -> Any:
    return content if isinstance(content, str) else content_of(block.part() for block in content)


class ThinkingBlock(BaseModel):
    type: Literal["thinking"]
    thinking: str

    def message(self, role: str) -> Json:
        return {"role": "assistant", "reasoning": self.thinking}


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def message(self, role: str) -> Json:
        arguments = str(self.input[INVALID_JSON]) if self.input.keys() == {INVALID_JSON} else self.input
        return {"role": "assistant", "tool_calls": [{"id": self.id, **function(self.name, arguments=arguments)}]}


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Content = ""

    def message(self, role: str) -> Json:
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": _for_chat(self.content)}


Block = Annotated[
    TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
    of_type("text", "image", "thinking", "tool_use", "tool_result"),
]


class InputMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]

    def messages(self) -> list[Json]:
        if isinstance(self.content, str) or not self.content:
            return [{"role": self.role, "content": self.content or ""}]
        return [block.message(self.role) for block in self.content]


class CustomTool(Body):
    unsupported: ClassVar = {"input_examples": None}

    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None

    def for_chat(self) -> Json:
        return function(self.name, description=self.description, parameters=self.input_schema, strict=self.strict)


class ToolChoice(Body):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> Json | str:
        return function(self.name) if self.type == "tool" else "required" if self.type == "any" else self.type


class Thinking(BaseModel):
    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    """Sets the chat template's `enable_thinking`. "adaptive" leaves it as it is. `budget_tokens` is not enforced."""


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")

    def for_chat(self) -> Json:
        return {"type": self.type, "json_schema": {"name": "output", "schema": self.json_schema, "strict": True}}


class OutputConfig(Body):
    unsupported: ClassVar = {"task_budget": None}

    effort: str | None = None
    """Given to the chat template as `reasoning_effort`."""
    format: OutputFormat | None = None


class Thread(Body):
    type: Literal["create", "continue"]
    previous_message_id: str = ""


class MessagesRequest(TranslatedRequest):
    unsupported: ClassVar = {
        **TranslatedRequest.unsupported,
        **dict.fromkeys(["compaction", "container", "mcp_servers"]),
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},  # this edits nothing
        "resumption": {"type": "disabled"},
    }

    messages: Items[InputMessage] = Field(min_length=1)
    """If the last one is the assistant's, the model continues it."""
    system: Text = ""
    stop_sequences: list[StopString] = Field([], max_length=64)
    tools: Items[Annotated[CustomTool, of_type("custom", default="custom")]] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: Annotated[Thinking, of_type("enabled", "disabled", "adaptive")] = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The earlier name of `output_config.format`."""
    thread: Thread | None = None
    """Store the conversation, or continue a stored one with its system prompt and tools."""

    def conversation(self, store: ConversationStore) -> Json:
        """The `messages` and `tools` in the chat format, with those of the thread that this request continues."""
        messages = [part for message in self.messages for part in message.messages()]
        tools = [tool.for_chat() for tool in self.tools]
        if self.thread and self.thread.type == "continue":
            earlier = store.get(self.thread.previous_message_id, 404, "thread.previous_message_id", "thread_not_found")
            return {"messages": earlier["messages"] + messages, "tools": tools or earlier["tools"]}
        system = [{"role": "system", "content": _for_chat(self.system)}] if self.system else []
        return {"messages": system + messages, "tools": tools}

    def chat(self, conversation: Json) -> ChatRequest:
        messages = joined(conversation["messages"], ("system", "user", "assistant"))
        thinking = {} if self.thinking.type == "adaptive" else {"enable_thinking": self.thinking.type == "enabled"}
        output_format = self.output_config.format or self.output_format
        return self.chat_with(
            messages=messages,
            continue_final_message=messages[-1]["role"] == "assistant",
            stop=self.stop_sequences or None,
            tools=conversation["tools"],
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            chat_template_kwargs=thinking | self.chat_template_kwargs,
            reasoning_effort=self.output_config.effort,
            response_format=output_format and output_format.for_chat(),
        )


async def create_message(body: MessagesRequest, endpoint: ChatEndpoint) -> Response:
    conversation = body.conversation(endpoint.store)
    chat = body.chat(conversation)

    def completed(message: Json) -> None:
        if body.thread:
            conversation["messages"] += InputMessage.model_validate(message).messages()
            endpoint.store.put(message["id"], conversation)

    return await answer(chat, endpoint, _MessageWriter(chat, endpoint, completed))


class _MessageWriter:
    def __init__(self, chat: ChatRequest, endpoint: ChatEndpoint, completed: Callable[[Json], None]) -> None:
        self._stop_sequences, self._template, self._completed = chat.parsing.stop, endpoint.template, completed
        self._blocks: list[Json] = []
        self.result: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": endpoint.model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def begin(self, output: RequestOutput) -> Iterator[Json]:
        self.result["usage"] = {"input_tokens": len(output.prompt_ids), "output_tokens": 0}
        yield {"type": "message_start", "message": self.result}

    def open(self, part: Part) -> Iterator[Json]:
        if part.kind == "call":
            self._blocks.append({"type": "tool_use", "id": part.call_id, "name": part.name, "input": {}})
        elif part.kind == "reasoning":
            self._blocks.append({"type": "thinking", "thinking": "", "signature": ""})
        else:
            self._blocks.append({"type": "text", "text": ""})
        yield self._block_event("start", content_block=self._blocks[-1])

    def extend(self, part: Part, text: str) -> Iterator[Json]:
        if part.kind == "call":
            yield self._block_event("delta", delta={"type": "input_json_delta", "partial_json": _input_json(text)})
        else:
            kind = self._blocks[-1]["type"]
            yield self._block_event("delta", delta={"type": f"{kind}_delta", kind: text})

    def close(self, part: Part) -> Iterator[Json]:
        if part.kind == "call":
            self._blocks[-1]["input"] = json.loads(_input_json(part.text))
        elif part.kind == "reasoning":
            signature = {"signature": "unsigned"}  # clients drop a thinking block that has none
            self._blocks[-1] |= {"thinking": part.text, **signature}
            yield self._block_event("delta", delta={"type": "signature_delta", **signature})
        else:
            self._blocks[-1]["text"] = part.text
        yield self._block_event("stop")

    def end(self, output: RequestOutput) -> Iterator[Json]:
        sequence = None
        if output.finish_reason == "length":
            reason = "max_tokens"
        elif output.reply and output.reply.tool_calls:
            reason = "tool_use"
        else:
            sequence = self._stop_sequence(output.completion.token_ids)
            reason = "stop_sequence" if sequence else "end_turn"
        stop = {"stop_reason": reason, "stop_sequence": sequence}
        self.result |= stop
        self.result["usage"]["output_tokens"] = len(output.completion.token_ids)
        self._completed(self.result)
        yield {"type": "message_delta", "delta": stop, "usage": self.result["usage"]}
        yield {"type": "message_stop"}

    def error(self, error: ApiError) -> Json:
        return error.anthropic_body

    def _stop_sequence(self, token_ids: list[int]) -> str | None:
        if self._template.end_token(token_ids):
            return None
        text = self._template.codec.spelling(token_ids)
        return min((stop for stop in self._stop_sequences if stop in text), key=text.index, default=None)

    def _block_event(self, stage: str, **fields: Any) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}


def _input_json(arguments: str) -> str:
    try:
        return json.dumps(arguments_of(arguments), allow_nan=False)
    except ValueError:
        return json.dumps({INVALID_JSON: arguments})
