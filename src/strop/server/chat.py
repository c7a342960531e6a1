"""The answer to a chat request, whoever samples it."""

import time
import uuid
from collections.abc import Sequence

from fastapi import Response

from strop.chat.template import Template
from strop.server.drafts import Draft, Source
from strop.server.logprobs import Logprobs
from strop.server.requests import ChatRequest
from strop.server.responses import Json, Piece, respond
from strop.server.text import chat_reply, thinks


async def answer_chat(body: ChatRequest, sources: Sequence[Source], model: str, template: Template) -> Response:
    logprobs, separate_thought = Logprobs(template, body.return_tokens_as_token_ids), thinks(template)

    def head(draft: Draft) -> Json:
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if body.stream else "chat.completion",
            "created": int(time.time()),
            "model": model,
            "prompt_token_ids": list(draft.prompt_ids) if body.wants_ids else None,
        }

    def choice(draft: Draft, piece: Piece) -> Json:
        reply = chat_reply(draft, template, body.reading, body.offered_tools)
        calls = reply.tool_calls if body.parallel_tool_calls else reply.tool_calls[:1]
        message: Json = {"role": "assistant"} if piece.first else {}
        content = piece.new("content", reply.content if separate_thought else reply.text)
        message["content"] = content or (None if calls else "")
        if separate_thought and (thought := piece.new("thought", reply.thought or "")):
            message |= {"reasoning": thought, "reasoning_content": thought}
        if calls:
            message["tool_calls"] = [{"index": i, **call} for i, call in enumerate(calls)] if body.stream else calls
        return {
            "delta" if body.stream else "message": message,
            "finish_reason": "tool_calls" if calls and draft.finish_reason == "stop" else draft.finish_reason,
            "logprobs": logprobs.for_chat(draft.completion, piece.places) if body.logprobs else None,
            "token_ids": piece.token_ids(draft) if body.wants_ids else None,
        }

    return await respond(sources, body, head, choice, body.n)


def model_list(model: str, context_tokens: int) -> Json:
    card = {"id": model, "object": "model", "created": 0, "owned_by": "strop", "max_model_len": context_tokens}
    return {"object": "list", "data": [card]}
