"""Tensors from one sender to many receivers: by NCCL between GPUs, and by gloo from a CPU. No call waits for ever."""

import base64
import re
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from typing import Self
from urllib.parse import urlsplit

import torch
from torch import Tensor

from strop.core.errors import RunError, UsageError
from strop.core.threads import in_daemon_thread
from strop.transport.address import address_towards
from strop.transport.gloo import SCHEME, GlooGroup
from strop.transport.nccl import ID_BYTES, NcclGroup

ABORT_SECONDS = 5.0


class Channel:
    """The sender is rank 0. Each call blocks for at most `seconds`, and one that fails closes the channel."""

    def __init__(self, group: GlooGroup | NcclGroup, seconds: float) -> None:
        self.device = group.device
        self.ticket = base64.b64encode(group.identity).decode()
        self.joined = False
        self._group = group
        self._seconds = seconds

    @classmethod
    def hosted(cls, device: torch.device, receiver_url: str, seconds: float) -> Self:
        """The sender's end. Receivers need its `ticket`."""
        with _explained():
            if device.type == "cuda":
                return cls(NcclGroup(device), seconds)
            return cls(GlooGroup.hosted(address_towards(str(urlsplit(receiver_url).hostname)), seconds), seconds)

    @classmethod
    def invited(cls, device: torch.device, ticket: str, seconds: float) -> Self:
        """A receiver's end."""
        try:
            identity = base64.b64decode(ticket, validate=True)
        except ValueError:
            identity = b""
        if identity.startswith(SCHEME):
            return cls(GlooGroup(identity, seconds), seconds)
        if len(identity) != ID_BYTES:
            raise UsageError(f"An NCCL id is {ID_BYTES} bytes in base64.")
        if device.type != "cuda":
            raise UsageError("NCCL needs a GPU at both ends, and this one has none.")
        return cls(NcclGroup(device, identity), seconds)

    def join(self, rank: int, size: int) -> None:
        """Return when all `size` members have joined."""
        self._bounded(partial(self._group.join, rank, size))
        self.joined = True

    def broadcast(self, tensor: Tensor) -> None:
        """Send or fill a contiguous tensor that is on `device`."""
        self._bounded(partial(self._group.broadcast, tensor))

    def close(self) -> None:
        self.joined = False
        wait([in_daemon_thread(self._group.abort)], ABORT_SECONDS)

    def _bounded(self, call: Callable[[], None]) -> None:
        outcome = in_daemon_thread(call)  # parts of NCCL cannot be interrupted
        try:
            with _explained():
                if not wait([outcome], self._seconds).done:
                    raise TimeoutError(f"a member was silent for {self._seconds:g} seconds (launch.freeze_seconds)")
                outcome.result()
        except RunError:
            self.close()
            wait([outcome], ABORT_SECONDS)  # a thread that returns from torch while Python exits would crash it
            raise


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        reason = re.sub(r"^\[\S+\] |(\. |\n).*", "", str(error), flags=re.DOTALL).rstrip(".")  # its first sentence
        raise RunError(
            f"The broadcast of the weights failed: {reason:.300}. "
            'If that recurs, set inference.weight_transfer = "files".'
        ) from error
