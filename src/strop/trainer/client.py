"""The client of a trainer in other processes, and the format of its calls."""

import asyncio
import json
import math
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import httpx
import numpy as np

from strop.core.batch import Batch, Output, Sample
from strop.core.concurrency import first_of, together, uninterrupted
from strop.core.errors import FolderError, RunError, error_from_json
from strop.core.images import Image, ImageSpan
from strop.ipc.peer import DEATH_SECONDS, POLL_SECONDS, Peer, Timeouts
from strop.storage.paths import absolute
from strop.trainer.packing import split_across_ranks

PROTOCOL = 3
ATTEMPTS = 5
DETECTION_SECONDS = DEATH_SECONDS + 4 * POLL_SECONDS  # the time that it takes to detect a dead rank
_CLASSES = {kind.__name__: kind for kind in (Batch, Sample, Output, ImageSpan)}


class RemoteTrainer:
    """A `Learner` at `url`. `settings` are the values that must be the same in the trainer and the orchestrator.

    Each call goes to every rank, and each rank is sent only its own share of a batch. Calls are numbered, and a rank
    never runs the same number twice, so a call is safe to retry.
    """

    def __init__(self, url: str, key: str, settings: Mapping[str, Any], timeouts: Timeouts) -> None:
        self._peer = partial(Peer, api_key=key, timeouts=timeouts)
        self._front = self._peer("trainer", url)
        self._ranks = [self._front]
        self._settings = settings
        session = secrets.token_hex(8)
        self._call_id: dict[str, Any] = {"protocol": PROTOCOL, "session": session, "number": 0, "updates": 0}
        self._last_call: asyncio.Task[list[Any]] | None = None

    async def connect(self) -> None:
        """Wait for the trainer and its ranks. A rank that cannot be reached directly is reached through the trainer."""
        await self._front.connect()
        urls = _result(self._front, await self._front.request("GET", "/ranks", attempts=ATTEMPTS))
        self._ranks = [self._peer(f"trainer's rank {number}", url) for number, url in enumerate(urls)] or self._ranks

        async def connect(number: int) -> None:
            if await self._ranks[number].health() != "up":  # as behind a tunnel or a firewall
                await self._ranks[number].close()
                self._ranks[number] = self._peer(f"trainer's rank {number}", f"{self._front.url}/ranks/{number}")
            await self._ranks[number].connect()

        await together(map(connect, range(len(urls))))

    async def start(self, checkpoint: str | None) -> None:
        self._call_id["updates"] = 0
        await self.call("start", checkpoint=checkpoint and absolute(checkpoint), settings=self._settings)

    async def forward_backward(self, batch: Batch, *, backward: bool = True, **options: Any) -> Output:
        shares = await asyncio.to_thread(split_across_ranks, batch.samples, len(self._ranks))
        arguments = [{"batch": replace(batch, samples=share), "backward": backward, **options} for share in shares]
        outputs = await self._call_each("forward_backward", arguments)
        logprobs = dict(zip(chain(*shares), chain(*(output.logprobs for output in outputs)), strict=True))
        return Output([logprobs[sample] for sample in batch.samples], outputs[0].sums)

    async def optim_step(self, lr: float) -> float:
        norm = await uninterrupted(self.call("optim_step", lr=lr))
        self._call_id["updates"] += 1
        return norm

    async def save(self, folder: str) -> None:
        await uninterrupted(self.call("save", folder=absolute(folder)))

    async def export(self, folder: str) -> None:
        await uninterrupted(self.call("export", folder=absolute(folder)))

    async def send_weights(self, method: str, action: str, **arguments: Any) -> Any:
        return await self.call("send_weights", method=method, action=action, **arguments)

    async def finish(self) -> None:
        """Tell the trainer that the run is complete. It may exit before it replies."""
        with suppress(RunError):
            await self.call("close")
            await self._front.request("POST", "/finish")

    async def close(self) -> None:
        if self._last_call:
            self._last_call.cancel()
            await asyncio.gather(self._last_call, return_exceptions=True)
        for peer in {self._front, *self._ranks}:
            await peer.close()

    async def call(self, name: str, /, **arguments: Any) -> Any:
        """Call a method on every rank, and return the first rank's result."""
        return (await self._call_each(name, [arguments] * len(self._ranks)))[0]

    async def _call_each(self, name: str, arguments: Sequence[Mapping[str, Any]]) -> list[Any]:
        """A cancelled call still reaches every rank, before the next one does. Otherwise the ranks would deadlock."""
        if self._last_call:
            await asyncio.gather(asyncio.shield(self._last_call), return_exceptions=True)
        self._call_id["number"] += 1
        calls = map(partial(self._send, name, dict(self._call_id)), self._ranks, arguments)
        self._last_call = asyncio.create_task(together(calls))
        for result in (results := await asyncio.shield(self._last_call)):
            if isinstance(result, FolderError):
                raise result
        return results

    async def _send(self, name: str, call_id: Mapping[str, Any], rank: Peer, arguments: Mapping[str, Any]) -> Any:
        body = await asyncio.to_thread(encode, arguments)
        try:
            response = await rank.request("POST", f"/calls/{name}", attempts=ATTEMPTS, params=call_id, content=body)
            return _result(rank, response)
        except FolderError as error:  # the other ranks will finish this call too
            return error
        except RunError as error:
            if rank is self._front:
                raise
            with suppress(TimeoutError):  # the other ranks fail before a dead one is detected
                await asyncio.wait_for(first_of(*(each.lost() for each in self._ranks)), DETECTION_SECONDS)
            raise RunError(f"{rank.name} failed. {error}") from error


def encode(value: Any) -> bytes:
    """A line of JSON, followed by the bytes of the arrays that it refers to. Each image is sent once."""
    data, sent = bytearray(), set[str]()

    def plain(item: Any) -> Any:
        if isinstance(item, Image):
            url = None if item.digest in sent else item.url
            sent.add(item.digest)
            return {"image": [item.digest, item.size, url]}
        if is_dataclass(item):
            return {"class": type(item).__name__, "fields": vars(item)}
        if not isinstance(item, np.ndarray):
            return item.item()  # a NumPy number
        data.extend(item.tobytes())
        return {"array": [item.dtype.str, item.shape, len(data) - item.nbytes]}

    return json.dumps(value, default=plain).encode() + b"\n" + data


def decode(body: bytes) -> Any:
    head, _, data = body.partition(b"\n")
    images: dict[str, Image] = {}

    def typed(item: dict[str, Any]) -> Any:
        if item.keys() == {"image"}:
            digest, size, url = item["image"]
            return images.setdefault(digest, Image(digest, tuple(size), url))
        if item.keys() == {"array"}:
            dtype, shape, offset = item["array"]
            return np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape).copy()
        return _CLASSES[item["class"]](**item["fields"]) if item.keys() == {"class", "fields"} else item

    return json.loads(head, object_hook=typed)


def _result(peer: Peer, response: httpx.Response) -> Any:
    try:
        reply = decode(response.content)
        if response.is_success:
            return reply["result"]
        raise error_from_json(reply["error"])
    except (ValueError, KeyError, TypeError):
        raise RunError(
            f"{peer.name} does not answer like this release of `strop trainer` (status {response.status_code}). "
            "Check trainer.url, and install the same release for every role."
        ) from None
