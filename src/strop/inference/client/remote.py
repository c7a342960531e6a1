"""Sample from running servers, strop's or vLLM's: balance requests across them, and keep their weights in sync."""

import asyncio
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate
from typing import Any

from strop.core.concurrency import together
from strop.core.errors import NoGrammars, PromptTooLong, RolloutError, RunError, StropError, UsageError
from strop.core.sampler import Completion, Routing, SamplingParams, VersionSpan, Weights, cache_keys, routing_from_text
from strop.inference.client.images import VllmImages, check_images_used, image_fields
from strop.ipc.peer import ConnectionLost, ServerClient
from strop.model.hub import same_model
from strop.weight_sync.method import WeightSync


class RemoteSampler:
    """A `Sampler` that balances requests across replicas, which must already be connected."""

    def __init__(self, replicas: Sequence["Replica"], group_size: int) -> None:
        self.context_tokens = min(replica.context_tokens for replica in replicas)
        self._replicas = replicas
        self._router = Router(len(replicas), group_size)

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Completion:
        keys = cache_keys(prompt_ids, params.images).tolist() if params.images else prompt_ids
        with self._router.route(keys) as index:
            return await self._replicas[index].sample(prompt_ids, params, self.context_tokens)

    async def update(self, weights: Weights) -> None:
        await together(replica.update(weights) for replica in self._replicas)

    async def sleep(self, urls: Collection[str]) -> None:
        """Have the vLLM servers at `urls` free their GPU memory until the next `update`."""
        await together(replica.sleep() for replica in self._replicas if replica.url in urls)


REMEMBERED_PROMPTS = 2**15


@dataclass(slots=True)
class _Prompt:
    """A prompt that was sent to `servers`. Its next `remaining` copies belong to one group, and go to `latest`."""

    servers: set[int] = field(default_factory=set)
    latest: int = 0
    remaining: int = 0


class Router:
    """Routes for prefix cache hits: a group goes to the least busy server, and a later turn follows the earlier one.

    Only a whole earlier prompt ties a request to a server, so a shared system message does not.
    """

    def __init__(self, servers: int, group_size: int) -> None:
        self._group_size = group_size
        self._running = [0] * servers
        self._sent = [0] * servers  # breaks ties, as when every episode is waiting for a tool
        self._prompts: dict[int, _Prompt] = {}  # by hash, least recently sent first

    @contextmanager
    def route(self, keys: Sequence[int]) -> Iterator[int]:
        """Yield the index of the server for a prompt's `cache_keys`. It counts as load there until the block ends."""
        server = self._choose(keys) if len(self._running) > 1 else 0
        self._running[server] += 1
        self._sent[server] += 1
        try:
            yield server
        finally:
            self._running[server] -= 1

    def _choose(self, keys: Sequence[int]) -> int:
        *prefixes, whole = accumulate(keys, lambda before, token: hash((before, token)), initial=0)
        prompt = self._prompts.pop(whole, None) or _Prompt()
        if not prompt.remaining:
            earlier = next((self._prompts[key] for key in reversed(prefixes) if key in self._prompts), None)
            servers = earlier.servers if earlier else range(len(self._running))
            prompt.latest = min(servers, key=lambda server: (self._running[server], self._sent[server]))
            prompt.servers.add(prompt.latest)
            prompt.remaining = self._group_size
        prompt.remaining -= 1
        self._prompts[whole] = prompt
        if len(self._prompts) > REMEMBERED_PROMPTS:
            del self._prompts[next(iter(self._prompts))]
        return prompt.latest


RESUME_SECONDS = 5.0  # how long a run that is ending tries to unpause the server
PROBE = "Größe: 12345 tokens,\n  and   the <b>end</b>. 語"
WEIGHT_ROUTES = "Training needs `strop inference`, or vLLM 0.32 or later started with VLLM_SERVER_DEV_MODE=1."
NO_MASKS = "Structured output in a rollout needs strop's own engine, which reports the tokens that a grammar allowed."


async def put_to_sleep(server: ServerClient) -> None:
    """vLLM drops its KV cache and moves its weights to the host. Level 2 would also drop the base of an adapter."""
    async with server.deadline("free its GPU memory"):
        await server.call("POST", "/sleep", params={"level": 1}, hint=WEIGHT_ROUTES)


class Replica:
    """One server, which gets its weights through `sync`. At most `max_requests` requests are in flight."""

    def __init__(
        self, server: ServerClient, sync: WeightSync, max_requests: int, vllm_images: VllmImages | None = None
    ) -> None:
        self.context_tokens = 0
        self.url = server.url
        self._server = server
        self._sync = sync
        self._vllm_images = vllm_images
        self._semaphore = asyncio.Semaphore(max_requests)
        self._model = ""
        self._is_vllm = False
        self._may_be_asleep = False
        self._probe_ids: list[int] = []
        self._version: int | None = None  # the last verified version; None until the first update
        self._incoming = 0  # differs from `_version` while an update is under way

    async def connect(self, model: str, encode: Callable[[str], list[int]]) -> None:
        """Wait for the server, and check that it serves `model` with the same tokenizer as `encode`."""
        cards = await self._server.open()
        with self._server.reading("/v1/models"):
            ours = (card for card in cards for key in ("id", "root") if same_model(card.get(key) or "", model))
            if (card := next(ours, None)) is None:
                raise UsageError(
                    f'{self._server.name} serves "{cards[0]["id"]}", and the settings have model = "{model}". '
                    "Change one of them. If it is the same model, give vLLM that name with --served-model-name."
                )
            self._model, self.context_tokens = card["id"], int(card["max_model_len"])
            self._is_vllm = self._may_be_asleep = card.get("owned_by") == "vllm"
        self._probe_ids = await self._server.tokenize(self._model, PROBE)
        if self._probe_ids != encode(PROBE):
            raise UsageError(f'{self._server.name} serves another model than "{model}": their tokenizers differ.')

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams, context_tokens: int) -> Completion:
        if len(prompt_ids) >= context_tokens:
            raise PromptTooLong(
                f"This model's maximum context length is {context_tokens} tokens, and the prompt has "
                f"{len(prompt_ids)}. Shorten the prompt, or start the server with a longer context."
            )
        if params.structure and self._is_vllm:
            raise NoGrammars(NO_MASKS)
        max_tokens = min(params.max_tokens, context_tokens - len(prompt_ids))  # vLLM refuses what might not fit
        params = replace(params, max_tokens=max_tokens, min_tokens=min(params.min_tokens, max_tokens))
        async with self._semaphore:
            oldest = self._version
            with self._sync.served_name(self._server, self._model) as model:
                choice = await self._complete(request_body(model, prompt_ids, params), params)
            with self._server.reading("/v1/completions"):
                reply = read_choice(choice, params)
                if params.routing_start is not None:
                    reply.routing = _routing(choice, len(prompt_ids) + len(reply.token_ids) - 1 - params.routing_start)
                reply.versions = await self._spans(choice.get("weight_versions"), oldest, len(reply.token_ids))
        return reply

    async def _complete(self, body: Mapping[str, Any], params: SamplingParams) -> Mapping[str, Any]:
        if params.images and self._is_vllm and self._vllm_images:
            return await self._vllm_images.complete(self._server, body, params.images)
        answer = await self._server.call("POST", "/v1/completions", json=body)
        with self._server.reading("/v1/completions"):
            check_images_used(self._server, choice := answer["choices"][0], params.images)
        return choice

    async def check_returns_kept(self) -> None:
        """Training with top-p, top-k or min-p needs the tokens that each draw was limited to."""
        body = request_body(self._model, self._probe_ids[:4], SamplingParams(max_tokens=1, top_k=2, return_kept=True))
        async with self._server.deadline("sample a token"):
            await self._server.call("POST", "/resume", hint=WEIGHT_ROUTES)  # a killed run may have left it paused
            answer = await self._server.call("POST", "/v1/completions", json=body)
        with self._server.reading("/v1/completions"):
            if not answer["choices"][0].get("kept_token_ids"):
                raise UsageError(
                    f"{self._server.name} does not return the tokens that each draw was limited to, so rollout.top_p, "
                    "top_k and min_p cannot be used in training. Remove them, or serve with strop's own engine."
                )

    async def sleep(self) -> None:
        self._may_be_asleep = True
        await put_to_sleep(self._server)

    async def update(self, weights: Weights) -> None:
        """Load new weights. Requests in flight pause, then continue with them. On vLLM they keep their old adapter."""
        async with self._server.deadline(f"load the weights of step {weights.version}"):
            if self._may_be_asleep:
                await self._server.call("POST", "/wake_up", hint=WEIGHT_ROUTES)
                self._may_be_asleep = False
            if self._version is None:
                # A killed run may have left the server paused.
                await self._server.call("POST", "/resume", hint=WEIGHT_ROUTES)
                await self._check_logprobs()
                await self._sync.prepare(self._server, await self._server_version())
            if weights.version != self._version:
                self._incoming = weights.version
                await self._load_and_resume(weights)
            self._checked(await self._server_version(), weights.version)
            self._version = weights.version

    async def _load_and_resume(self, weights: Weights) -> None:
        try:
            for attempt in range(1, self._sync.attempts + 1):
                try:
                    await self._load(weights)
                    break
                except ConnectionLost:  # redo every step, because a restarted server is no longer paused
                    if attempt == self._sync.attempts:
                        raise
            await self._server.call("POST", "/resume")
        except BaseException:
            with suppress(StropError, TimeoutError):
                await asyncio.wait_for(self._server.call("POST", "/resume"), RESUME_SECONDS)
            raise

    async def _load(self, weights: Weights) -> None:
        current = await self._server_version()
        # Check before loading, or the new version would hide that requests in flight used the wrong weights.
        if self._version is not None:
            self._checked(current, self._version)
        # vLLM keeps each adapter's cache apart, so it loads one without the pause that would reset them all.
        if self._sync.replaces_weights or not self._is_vllm:
            await self._server.call("POST", "/pause", attempts=1, params={"mode": "keep"})
        if self._sync.replaces_weights and self._is_vllm:
            await self._reset_cache()
        await self._sync.load(self._server, weights)
        label = {"new_version": str(weights.version)}
        await self._server.call("POST", "/update_weight_version", attempts=1, json=label)

    async def _reset_cache(self) -> None:
        """Paused requests are prefilled again under the new weights. strop's own server does this unasked."""
        path = "/reset_prefix_cache"
        answer = await self._server.call("POST", path, attempts=1, params={"reset_running_requests": True})
        with self._server.reading(path):
            if not answer["success"]:
                raise RunError(f"{self._server.name} could not reset its KV cache. Restart it, and run again.")

    async def _spans(self, reported: Any, oldest: int | None, length: int) -> list[VersionSpan]:
        if oldest is None:
            return [VersionSpan(0, 0, length)]
        if reported:
            return [VersionSpan(self._checked(s["version"], oldest), s["start"], s["end"]) for s in reported]
        # vLLM reports no per-token versions, so use the version at the request's start. That is a lower bound, provided
        # that the server has not restarted.
        self._checked(await self._server_version(), oldest)
        return [VersionSpan(oldest, 0, length)]

    async def _server_version(self) -> str:
        with self._server.reading("/weight_info"):
            return str((await self._server.call("GET", "/weight_info", hint=WEIGHT_ROUTES))["weight_version"])

    def _checked(self, version: str | int, oldest: int) -> int:
        """Return a version that the server reports, after checking that this run sent it, at or after `oldest`."""
        if not str(version).isdecimal() or not oldest <= int(version) <= self._incoming:
            raise RunError(
                f'{self._server.name} holds the weights "{version}", not those of step {oldest}. It has restarted, '
                "or another run is using it. Run again to resume."
            )
        return int(version)

    async def _check_logprobs(self) -> None:
        """Check that log-probabilities reflect the temperature: halving it must double the gap between two of them."""
        tops = []
        for temperature in (1.0, 0.5):
            params = SamplingParams(max_tokens=1, temperature=temperature, top_logprobs=5)
            reply = await self.sample(self._probe_ids[:4], params, self.context_tokens)
            tops.append(reply.top_logprobs[0].values())
        warm, cold = (max(top) - min(top) for top in tops)
        if abs(cold - 2 * warm) > warm / 2 or max(tops[1]) > 0:
            raise UsageError(
                f"{self._server.name} reports log-probabilities that are not those it samples from, so training would "
                "be wrong. Start vLLM with --logprobs-mode processed_logprobs."
            )


LOG_ZERO = -9999.0  # the API's value for log(0)


def request_body(model: str, prompt_ids: Sequence[int], params: SamplingParams) -> dict[str, Any]:
    """Every parameter is sent, because vLLM silently fills in missing ones from the model's generation config."""
    fields = asdict(replace(params, images=()))
    fields["logprobs"] = fields.pop("top_logprobs")
    del fields["prompt_logprobs"], fields["images"]
    if not params.return_kept:  # vLLM does not know it
        del fields["return_kept"]
    if params.structure is None:
        del fields["structure"]
    if (start := fields.pop("routing_start")) is not None:
        fields["routed_experts_prompt_start"] = start
    return {
        **fields,
        **image_fields(params.images),
        "model": model,
        "prompt": [int(token) for token in prompt_ids],
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "skip_special_tokens": False,  # a stop string may be a special token
    }


def read_choice(choice: Mapping[str, Any], params: SamplingParams) -> Completion:
    """Parse a choice, without its versions. A malformed one raises `LookupError`, `TypeError` or `ValueError`."""
    if (reason := choice["finish_reason"]) not in ("stop", "length"):
        raise RolloutError(f'The server ended a reply with "{reason}".')
    token_ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    if not token_ids or len(token_ids) != len(logprobs) or not all(LOG_ZERO < value < math.inf for value in logprobs):
        raise ValueError("each token needs a finite log-probability")
    tops = choice["logprobs"]["top_logprobs"] if params.top_logprobs else []
    kept = choice["kept_token_ids"] if params.return_kept else []
    if kept and not all(token in among for token, among in zip(token_ids, kept, strict=True)):
        raise ValueError("each token must be among those that were kept for it")
    top_logprobs = [_top_logprobs(top, params.top_logprobs) for top in tops]
    allowed = choice.get("allowed_tokens") or []
    if params.structure and len(allowed) != len(token_ids):  # the server has ignored it
        raise NoGrammars(NO_MASKS)
    return Completion(token_ids, logprobs, [], reason, top_logprobs, kept=kept, allowed=allowed)


def _routing(choice: Mapping[str, Any], tokens: int) -> Routing | None:
    """None for a dense model, and for vLLM without --enable-return-routed-experts."""
    routing = routing_from_text(choice.get("routed_experts"))
    if routing is not None and (routing.ndim != 3 or len(routing) != tokens):
        raise ValueError(f"routed_experts has the shape {list(routing.shape)}, for {tokens} tokens")
    return routing


def _top_logprobs(top: Mapping[str, float], count: int) -> dict[int, float]:
    # The server adds the sampled token to the top ones, so there may be one too many.
    ranked = sorted(top.items(), key=lambda entry: -entry[1])[:count]
    return {int(token.removeprefix("token_id:")): logprob for token, logprob in ranked if logprob > LOG_ZERO}
