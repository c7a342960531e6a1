"""The routes that sample: chat completions and the APIs built on them, text completions, and token ids in and out."""

import re
import secrets
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fastapi import APIRouter, Response

from strop.chat.grammar import forced_ids, tools_without_grammar
from strop.chat.prefill import prefill_ids
from strop.chat.template import Template
from strop.core.errors import NoGrammars, PromptTooLong
from strop.core.images import ImageSpan
from strop.core.message import Message, as_messages
from strop.core.sampler import routing_to_text
from strop.server.anthropic_messages import MessagesRequest, create_message
from strop.server.detokenize import Logprobs, plain_text, unsent_reply
from strop.server.images import decode_ahead, decoded
from strop.server.openai_responses import ResponsesRequest, create_response
from strop.server.requests import ChatRequest, ChatTokensRequest, CompletionRequest, GenerateRequest, TokenizeChat
from strop.server.responses import Delta, Json, OutputStream, RequestOutput, respond
from strop.server.schemas import (
    ANTHROPIC_ERRORS,
    ChatResponse,
    CompletionResponse,
    GenerateResponse,
    MessagesResponse,
    ResponsesResponse,
    TokenCount,
    whole_or_streamed,
)
from strop.server.service import Service
from strop.server.translation import ChatEndpoint, ConversationStore

MIN_CHARACTERS = 2**18  # always accepted, so that /tokenize can count a text that exceeds the context
STORED_MIB = 256  # of conversations


class ChatPrompt(NamedTuple):
    """`prefill` are the token ids that the reply starts with."""

    token_ids: list[int]
    prefill: list[int]
    images: tuple[ImageSpan, ...]


class Prompts:
    """Tokenizes prompts. Text that cannot fit the context is rejected first, as megabytes take seconds to encode."""

    def __init__(self, template: Template, context_tokens: int) -> None:
        self._template, self._context_tokens = template, context_tokens
        longest_token = max(map(len, template.tokenizer.get_vocab()))
        self._max_characters = max(context_tokens * longest_token, MIN_CHARACTERS)

    async def of_chat(self, body: ChatRequest | TokenizeChat) -> ChatPrompt:
        await decode_ahead(history := as_messages(body.history), self._template)
        if isinstance(body, ChatTokensRequest):
            token_ids, prefill = body.tokens, list[int]()
        else:
            token_ids, prefill = self._rendered(body, history)
        return ChatPrompt(token_ids, prefill, self._template.image_spans(history, token_ids))

    def _rendered(self, body: ChatRequest | TokenizeChat, history: list[Message]) -> tuple[list[int], list[int]]:
        template, variables = self._template, body.variables
        tools = body.offered_tools
        text = self._bounded(template.render(history, tools, variables, body.add_generation_prompt))
        if not body.continue_final_message:
            return template.codec.encode(text), []
        prefill, needed = prefill_ids(template, history[:-1], history[-1], tools, variables)
        return template.prompt_ids(history[:-1], tools, needed), prefill

    async def count(self, body: ChatRequest) -> TokenCount:
        prompt_ids, prefill, _ = await self.of_chat(body)
        prefix = prefill or forced_ids(self._template, body.structure)
        return {"input_tokens": len(prompt_ids) + len(prefix)}

    def of_completion(self, body: CompletionRequest) -> list[list[int]]:
        prompt = body.prompt
        several = prompt if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]
        return [self.of_text(one, body.add_special_tokens) if isinstance(one, str) else one for one in several]  # type: ignore[misc]

    def of_text(self, text: str, add_special_tokens: bool) -> list[int]:
        """The client has applied any chat template itself, so control tokens in this text are encoded as such."""
        tokenizer = self._template.tokenizer
        text = self._bounded(text).encode(errors="replace").decode()  # tokenizers refuse half of a surrogate pair
        token_ids = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        doubled = add_special_tokens and token_ids[:2] == [tokenizer.bos_token_id] * 2
        return tokenizer.encode(text, add_special_tokens=False, verbose=False) if doubled else token_ids

    def _bounded(self, text: str) -> str:
        if len(text) > self._max_characters:
            raise PromptTooLong(
                f"This model's maximum context length is {self._context_tokens} tokens, and the prompt has "
                f"{len(text)} characters. Shorten the prompt."
            )
        return text


async def _or_else(stream: OutputStream, fallback: Callable[[NoGrammars], OutputStream]) -> OutputStream:
    """A grammar is refused before the first token."""
    try:
        async with aclosing(stream):
            async for output in stream:
                yield output
    except NoGrammars as error:
        async with aclosing(fallback(error)) as outputs:
            async for output in outputs:
                yield output


def generation_routes(service: Service, prompts: Prompts) -> APIRouter:
    router, template = APIRouter(tags=["Generation"]), service.template
    store = ConversationStore(STORED_MIB)

    @router.post("/v1/chat/completions", responses=whole_or_streamed(ChatResponse))
    async def chat_completion(body: ChatRequest) -> Response:
        """Reply to a conversation, as OpenAI's route does."""
        return await answer_chat(body, await start(body), service.model, template)

    @router.post("/v1/chat/completions/tokens", responses=whole_or_streamed(ChatResponse))
    async def chat_completion_from_tokens(body: ChatTokensRequest) -> Response:
        """Reply to a conversation that the client has already tokenized."""
        return await answer_chat(body, await start(body), service.model, template)

    async def start(body: ChatRequest) -> list[OutputStream]:
        prompt = await prompts.of_chat(body)
        prefix = prompt.prefill or forced_ids(template, body.structure)
        streams = service.streams([prompt.token_ids + prefix], body, len(prefix), prompt.images)
        fallbacks = (partial(without_grammar, body, prompt, index) for index in range(body.n))
        return [parse_stream(_or_else(*pair), body, template) for pair in zip(streams, fallbacks, strict=True)]

    def without_grammar(body: ChatRequest, prompt: ChatPrompt, index: int, error: NoGrammars) -> OutputStream:
        must_call = tools_without_grammar(body.structure, error)
        params = replace(body.params(index), structure=None, images=prompt.images)
        prefix = prompt.prefill or template.forced_call_ids(must_call, body.offered_tools, body.variables)
        return service.reply(prompt.token_ids + prefix, params, len(prefix))

    endpoint = ChatEndpoint(service.model, template, start, store)

    @router.post("/v1/responses", responses=whole_or_streamed(ResponsesResponse))
    async def response(body: ResponsesRequest) -> Response:
        """Reply to a conversation, as OpenAI's Responses API does."""
        return await create_response(body, endpoint)

    @router.post("/v1/messages", responses=whole_or_streamed(MessagesResponse) | ANTHROPIC_ERRORS)
    async def message(body: MessagesRequest) -> Response:
        """Reply to a conversation, as Anthropic's Messages API does."""
        return await create_message(body, endpoint)

    @router.post("/v1/messages/count_tokens", responses=ANTHROPIC_ERRORS)
    async def count_tokens(body: MessagesRequest) -> TokenCount:
        """Count the tokens of the prompt that `/v1/messages` would use."""
        return await prompts.count(body.chat(body.conversation(store)))

    @router.post("/v1/completions", responses=whole_or_streamed(CompletionResponse))
    async def completion(body: CompletionRequest) -> Response:
        """Continue one or several prompts, given as text or token ids."""
        logprobs = Logprobs(template, body.return_tokens_as_token_ids)

        def choice(output: RequestOutput, delta: Delta) -> Json:
            whole = plain_text(output, template, body.parsing, body.stop_token_ids)
            text = delta.new("text", whole)
            offset, wanted = len(whole) - len(text), body.logprobs is not None
            kept = output.completion.kept[delta.positions.start : delta.positions.stop]
            allowed = output.completion.allowed[delta.positions.start : delta.positions.stop]
            return {
                "allowed_tokens": allowed if body.structure else None,
                "kept_token_ids": list(map(list, kept)) if body.return_kept else None,
                "routed_experts": routing_to_text(output.completion.routing) if delta.finished else None,
                "image_count": len(body.images),
                "text": text,
                "finish_reason": output.finish_reason,
                "logprobs": logprobs.for_completion(output.completion, delta.positions, offset) if wanted else None,
                "prompt_logprobs": None if body.prompt_logprobs is None else logprobs.for_prompt(output.completion),
                "prompt_token_ids": output.prompt_ids if body.wants_ids and delta.first else None,
                "token_ids": delta.token_ids(output) if body.wants_ids else None,
                "weight_versions": service.spans(output.completion) if delta.finished else None,
            }

        images = zip(await decoded([each["url"] for each in body.images], template), body.images, strict=True)
        spans = tuple(ImageSpan(image, each["start"], each["end"]) for image, each in images)
        streams = service.streams(prompts.of_completion(body), body, images=spans)
        return await respond(streams, body, lambda _: _head("cmpl", "text_completion", service.model), choice, body.n)

    @router.post("/inference/v1/generate", responses=whole_or_streamed(GenerateResponse))
    async def generate(body: GenerateRequest) -> Response:
        """Take token ids, and return token ids."""
        sampling, logprobs = body.sampling_params, Logprobs(template, as_ids=True)

        def head(output: RequestOutput) -> Json:
            return {"request_id": uuid.uuid4().hex, "model": service.model, "prompt_token_ids": output.prompt_ids}

        def choice(output: RequestOutput, delta: Delta) -> Json:
            wanted = sampling.logprobs is not None
            return {
                "finish_reason": output.finish_reason,
                "logprobs": logprobs.for_chat(output.completion, delta.positions) if wanted else None,
                "token_ids": delta.token_ids(output),
                "weight_versions": service.spans(output.completion) if delta.finished else None,
            }

        return await respond(service.streams([body.token_ids], sampling), body, head, choice, sampling.n)

    return router


async def answer_chat(body: ChatRequest, streams: Sequence[OutputStream], model: str, template: Template) -> Response:
    logprobs = Logprobs(template, body.return_tokens_as_token_ids)

    def head(output: RequestOutput) -> Json:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        prompt_ids = list(output.prompt_ids) if body.wants_ids else None
        return _head("chatcmpl", kind, model) | {"prompt_token_ids": prompt_ids}

    def choice(output: RequestOutput, delta: Delta) -> Json:
        reasoning, content, calls = unsent_reply(output, delta, template, body)
        message: Json = {"role": "assistant"} if delta.first else {}
        message["content"] = content or (None if calls else "")
        if reasoning:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls:
            message["tool_calls"] = [{"index": i, **call} for i, call in enumerate(calls)] if body.stream else calls
        return {
            "delta" if body.stream else "message": message,
            "finish_reason": "tool_calls" if calls and output.finish_reason == "stop" else output.finish_reason,
            "logprobs": logprobs.for_chat(output.completion, delta.positions) if body.logprobs else None,
            "token_ids": delta.token_ids(output) if body.wants_ids else None,
        }

    return await respond(streams, body, head, choice, body.n)


async def parse_stream(stream: OutputStream, body: ChatRequest, template: Template) -> OutputStream:
    """Pass on the stream's outputs, and parse the last one into a reply."""
    tools, parsing, held = body.offered_tools, body.parsing, False
    async with aclosing(stream):
        async for output in stream:
            if output.finish_reason:
                call_seed = secrets.randbits(63)  # the server cannot know which call ids a conversation has used
                completion, reply = template.parse_completion(
                    output.prompt_ids, output.prefix_length, output.completion, tools, parsing, call_seed
                )
                yield replace(output, completion=completion, reply=reply)
            elif body.stream and not held:
                # Copy the completion: the engine keeps changing it, and it must not look finished until it is parsed.
                completion = replace(output.completion, token_ids=list(output.completion.token_ids))
                if parsing.one_call:  # tokens after the first call may be dropped, so none is sent once it opens
                    text = template.codec.decode(output.split()[1])
                    held = bool(re.search(template.format.opening, text, re.DOTALL))
                if not held:
                    yield replace(output, completion=completion)


def _head(id_prefix: str, kind: str, model: str) -> Json:
    """The fields that every OpenAI response has."""
    return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def model_list(model: str, context_tokens: int) -> Json:
    card = {"id": model, "object": "model", "created": 0, "owned_by": "strop", "max_model_len": context_tokens}
    return {"object": "list", "data": [card]}
