"""Where a server's next weights come from: a folder, an adapter's folder, or a trainer's broadcast."""

import asyncio
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from strop.core.errors import UsageError
from strop.model.device import compute
from strop.model.model import Model, stored_name
from strop.run.adapters import read_adapter
from strop.run.reloading import read_weights
from strop.transport.channel import Channel


class Receiver:
    """A server's `Loader`. A trainer that broadcasts may be silent for `seconds`."""

    def __init__(self, served: Model, seconds: float) -> None:
        self._served = served
        self._seconds = seconds
        self._names = {stored_name(name): name for name, _ in served.named_parameters()}
        self._channel: Channel | None = None
        self._received: dict[str, Tensor] = {}

    async def weights(self, location: str) -> dict[str, Tensor]:
        return await compute(partial(read_weights, location, self._served))

    async def adapter(self, location: str) -> tuple[dict[str, Tensor], float]:
        return await compute(partial(read_adapter, location, self._served))

    async def join(self, ticket: str, rank: int, size: int) -> None:
        await asyncio.to_thread(self._leave)
        self._channel = Channel.invited(self._served.device, ticket, self._seconds)
        await asyncio.to_thread(self._channel.join, rank, size)

    def begin(self) -> None:
        self._received = {}

    async def receive(self, layout: Sequence[tuple[str, str, list[int]]]) -> None:
        await asyncio.to_thread(self._receive, layout)

    def received(self) -> dict[str, Tensor]:
        tensors, self._received = self._received, {}
        if missing := set(self._names.values()) - tensors.keys():
            raise _refusal(f"{min(missing)} was not sent")
        return tensors

    def _receive(self, layout: Sequence[tuple[str, str, list[int]]]) -> None:
        if not (self._channel and self._channel.joined):
            raise _refusal("no trainer is connected; call /init_weight_transfer_engine first")
        try:
            for name, dtype, shape in layout:
                if name not in self._names or list(self._served.get_parameter(self._names[name]).shape) != shape:
                    raise _refusal(f"the model has no {name:.200} of the shape {shape}")
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self._channel.device)
                self._channel.broadcast(tensor)
                if not tensor.isfinite().all():
                    raise _refusal(f"{name} is not finite")
                self._received[self._names[name]] = tensor
        except torch.OutOfMemoryError:
            self._leave()
            raise _refusal("the device has no room for a second copy of the model") from None
        except Exception:
            self._leave()  # so that the trainer does not wait for us
            raise

    def _leave(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel, self._received = None, {}


def _refusal(reason: str) -> UsageError:
    return UsageError(f"The broadcast cannot be used: {reason}. The old weights are still served.")
