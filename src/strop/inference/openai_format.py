"""The bodies of OpenAI's chat API, as a client writes and reads them."""

import json
from collections.abc import Sequence
from typing import Any

from strop.chat.calls import ToolSchemas
from strop.chat.reply import split_thought
from strop.chat.template import separate_thought
from strop.core.message import Message
from strop.core.sampler import SamplingParams
from strop.inference.text_chat import Response

_NEUTRAL = SamplingParams(max_tokens=1)


def request_body(model: str, messages: Sequence[Message], tools: ToolSchemas, params: SamplingParams) -> dict[str, Any]:
    """Only what was asked for is sent, because strict servers refuse keys that they do not know."""
    optional = {key: getattr(params, key) for key in ("top_p", "top_k", "min_p", "stop")}
    return {
        "model": model,
        "messages": [_without_thought(message) for message in messages],
        "max_tokens": params.max_tokens,
        "temperature": params.temperature,
        **({} if params.seed is None else {"seed": params.seed % 2**31}),
        **({"tools": list(tools)} if tools else {}),
        **{key: value for key, value in optional.items() if value != getattr(_NEUTRAL, key)},
    }


def read_response(body: bytes, max_tokens: int) -> Response:
    """The first choice, or a `ValueError`."""
    try:
        parsed = json.loads(body)
        choice = parsed["choices"][0]
        message = Message(choice["message"])
        if choice.get("finish_reason") in ("error", "abort"):
            raise ValueError("the server gave up on it")
        thought = separate_thought(message)
        return Response(
            f"<think>{thought}</think>{message.content}" if thought else message.content,
            [_call(call, index) for index, call in enumerate(message.tool_calls)],
            tokens=min(int((parsed.get("usage") or {}).get("completion_tokens") or 0), max_tokens),
            cut_off=choice.get("finish_reason") == "length",
        )
    except (LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise ValueError("it is not a chat completion") from error


def read_models(body: bytes) -> list[str]:
    """The names in a list of models. Not every server has one."""
    try:
        return [str(model["id"]) for model in json.loads(body)["data"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []


def _without_thought(message: Message) -> Message:
    thought, content = split_thought(message.content)
    return Message(message, content=content) if message.role == "assistant" and thought is not None else message


def _call(call: dict[str, Any], index: int) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or "{}"
    function = {
        "name": str(call["function"].get("name") or ""),
        "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments),
    }
    return {**call, "id": call.get("id") or f"call_{index}", "type": "function", "function": function}
