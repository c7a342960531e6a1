"""The model that is served, and the state that the routes share."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal

from strop.chat.template import Template
from strop.core.images import ImageSpan
from strop.core.sampler import Completion, SamplingParams, Weights
from strop.server.errors import ApiError, busy
from strop.server.requests import SamplingFields
from strop.server.responses import Json, OutputStream, RequestOutput

if TYPE_CHECKING:
    from strop.inference.engine.engine import Engine

PauseMode = Literal["abort", "wait", "keep"]
Tensors = Mapping[str, Any]


class Service:
    """The served model. `adapter` names the LoRA adapter that is applied to every request, if there is one."""

    def __init__(
        self, model: str, engine: "Engine", template: Template, max_replies: int, freeze_seconds: float
    ) -> None:
        self.model, self.engine, self.template = model, engine, template
        self.freeze_seconds = freeze_seconds  # the timeout for a trainer's broadcast
        self.adapter: str | None = None
        self.replies = self.sampled_tokens = 0
        self._max_replies = max_replies
        self._labels = ["default"]  # vLLM's weight versions are strings, and the engine's are indices into this
        self._sampling = 0
        self._unpaused, self._idle, self._update_lock = asyncio.Event(), asyncio.Event(), asyncio.Lock()
        self._unpaused.set()
        self._idle.set()

    def streams(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: SamplingFields,
        prefix_length: int = 0,
        images: tuple[ImageSpan, ...] = (),
    ) -> list[OutputStream]:
        """One output stream for each of the `n` replies to each prompt."""
        if not 0 < (count := len(prompts) * sampling.n) <= self._max_replies:
            allowed = f"It may ask for 1 to {self._max_replies} (server.max_requests)."
            raise ApiError(400, f"The request asks for {count} replies. {allowed}", "n")
        params = [replace(sampling.params(index), images=images) for index in range(sampling.n)]
        return [self.reply(ids, each, prefix_length) for ids in prompts for each in params]

    async def reply(self, prompt_ids: Sequence[int], params: SamplingParams, prefix_length: int) -> OutputStream:
        if self.replies >= self._max_replies:
            raise busy(f"{self._max_replies} replies")
        if prefix_length and params.structure:
            params = replace(params, structure=replace(params.structure, prefix_length=prefix_length))
        self.replies += 1
        completion, started = Completion(), False
        try:
            while not self._unpaused.is_set():
                await self._unpaused.wait()
            self._sampling, started = self._sampling + 1, True
            self._idle.clear()
            async with aclosing(self.engine.stream(prompt_ids, params)) as completions:
                async for completion in completions:
                    yield RequestOutput(prompt_ids, completion, prefix_length)
            if not completion.finish_reason:
                yield RequestOutput(prompt_ids, completion, prefix_length, aborted=True)
        finally:
            self.replies -= 1
            self.sampled_tokens += len(completion.token_ids)
            self._sampling -= started
            if not self._sampling:
                self._idle.set()

    @property
    def paused(self) -> bool:
        return not self._unpaused.is_set()

    async def pause(self, mode: PauseMode) -> None:
        """Make new requests wait for `resume`. By the mode, running ones are aborted, finished or frozen."""
        self._unpaused.clear()
        if mode == "wait":
            self.engine.resume()  # requests frozen by an earlier pause could otherwise never finish
            await self._idle.wait()
            return
        await self.engine.pause()
        if mode == "abort":
            self.engine.abort()

    def resume(self) -> None:
        self.engine.resume()
        self._unpaused.set()

    async def locked(self, work: Awaitable[None]) -> None:
        """Run a weight update under the lock, shielded so that a client's disconnection cannot interrupt it."""

        async def under_lock() -> None:
            async with self._update_lock:
                await work

        await asyncio.shield(under_lock())

    async def load(self, tensors: Tensors, lora_scale: float | None = None, adapter: str | None = None) -> None:
        """Load full weights or, with `lora_scale`, a LoRA adapter. Call this through `locked`."""
        await self.engine.update(Weights(self.engine.version, tensors, lora_scale=lora_scale))
        self.adapter = adapter

    @property
    def version(self) -> str:
        return self._labels[self.engine.version]

    async def set_version(self, label: str) -> None:
        async with self._update_lock:
            self._labels.append(label)
            self.engine.version = len(self._labels) - 1

    def spans(self, completion: Completion) -> list[Json]:
        runs = groupby(completion.versions, lambda span: self._labels[span.version])
        listed = ((label, list(spans)) for label, spans in runs)
        return [{"version": label, "start": spans[0].start, "end": spans[-1].end} for label, spans in listed]
