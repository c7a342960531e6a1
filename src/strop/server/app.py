"""The ASGI app of `strop inference`: all its routes, behind the request guard."""

from collections.abc import Iterator
from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.responses import PlainTextResponse
from fastapi.security import HTTPBearer
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp

from strop.server.errors import ERROR_HANDLERS, ApiError
from strop.server.generation import Prompts, generation_routes, model_list
from strop.server.guard import RequestGuard
from strop.server.requests import DetokenizeRequest, TokenizeChat, TokenizeText
from strop.server.responses import Json
from strop.server.schemas import ErrorResponse, TokenizeResponse
from strop.server.service import Service
from strop.server.settings import ServerSettings
from strop.server.weights import weight_routes

ERRORS = "400: invalid request. 401: no valid key. 413: too large. 429: the queue is full; see Retry-After."


def build_app(service: Service, settings: ServerSettings) -> ASGIApp:
    app = FastAPI(
        title="strop inference",
        version=version("strop"),
        description=f"An OpenAI- and vLLM-compatible server for {service.model}.",
        responses={"4XX": {"model": ErrorResponse, "description": ERRORS}},
        dependencies=[Depends(HTTPBearer(auto_error=False))] if settings.api_key else [],  # the guard checks it
        exception_handlers=ERROR_HANDLERS,
        redoc_url=None,
    )
    tokenizer, context_tokens = service.template.tokenizer, service.engine.context_tokens
    prompts, vocabulary = Prompts(service.template, context_tokens), len(tokenizer)
    generation = generation_routes(service, prompts)
    app.include_router(generation)
    app.include_router(weight_routes(service))

    @app.post("/tokenize", tags=["Tokens"])
    async def tokenize(body: TokenizeChat | TokenizeText) -> TokenizeResponse:
        """Tokenize a text, or a conversation with the model's chat template."""
        if isinstance(body, TokenizeChat):
            prompt = await prompts.of_chat(body)
            tokens = prompt.token_ids + prompt.prefill
        else:
            tokens = prompts.of_text(body.prompt, body.add_special_tokens)
        return {"count": len(tokens), "max_model_len": context_tokens, "tokens": tokens}

    @app.post("/detokenize", tags=["Tokens"])
    async def detokenize(body: DetokenizeRequest) -> dict[str, str]:
        """Decode token ids, keeping special tokens."""
        if max(body.tokens, default=0) >= vocabulary:
            raise ApiError(400, f"Each token must be from 0 to {vocabulary - 1}.", "tokens")
        return {"prompt": service.template.codec.spelling(body.tokens)}

    @app.get("/v1/models", tags=["Status"])
    async def models() -> Json:
        """List the served model with its `max_model_len`, and then its LoRA adapter if one is loaded."""
        listed = model_list(service.model, context_tokens)
        if service.adapter:
            listed["data"].append(listed["data"][0] | {"id": service.adapter, "parent": service.model})
        return listed

    @app.get("/health", tags=["Status"], openapi_extra={"security": [{}]})
    async def health() -> dict[str, str]:
        """Answers once the model is loaded, and needs no key."""
        return {"status": "ok"}

    @app.get("/metrics", tags=["Status"], response_class=PlainTextResponse)
    async def metrics() -> PlainTextResponse:
        """Queue length, KV cache use and token counts, in Prometheus's text format."""
        return PlainTextResponse(generate_latest(Metrics(service)), media_type="text/plain; version=0.0.4")

    settings = settings.for_images() if service.template.takes_images else settings
    return RequestGuard(app, settings, queued={getattr(route, "path", "") for route in generation.routes})


class Metrics(Collector):
    """Prometheus metrics. Those that vLLM also has use vLLM's names, which routers and dashboards look for."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        service, now = self._service, self._service.engine.statistics()
        gauges = [
            ("vllm:num_requests_running", "Replies that are being sampled.", now["running"]),
            ("vllm:num_requests_waiting", "Replies that are queued.", max(service.replies - now["running"], 0)),
            ("vllm:kv_cache_usage_perc", "Fraction of the KV cache in use.", now["slots_used"] / now["slots"]),
            ("strop:cache_slots_used", "KV cache slots in use, one for each token.", now["slots_used"]),
            ("strop:cache_slots", "KV cache slots in total.", now["slots"]),
        ]
        counters = [
            ("vllm:generation_tokens", "Tokens sampled for finished replies.", service.sampled_tokens),
            ("strop:computed_tokens", "Tokens computed, excluding prefix cache hits.", now["computed_tokens"]),
        ]
        yield from (GaugeMetricFamily(*gauge) for gauge in gauges)
        yield from (CounterMetricFamily(*counter) for counter in counters)
