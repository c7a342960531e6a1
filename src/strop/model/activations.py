"""Reuse the sampler's activations in the trainer's forward pass, while both have the same weights.

The trainer still runs the model, so autograd builds its usual graph. Only its matmuls and its attention are replaced
by lookups.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strop.model.kernels import matmul
from strop.model.kernels.cpu import native

MISSING = -1
NOTHING_KEPT = torch.zeros(4, dtype=torch.long)
FindSlot = Callable[[int, int], int | None]
"""Given the parent's KV cache slot, or -1 at the root, and a token's cache key: that token's slot."""


class ActivationCache:
    """For each slot of the KV cache, the outputs of a dense `Decoder`'s matmuls and attention, on a CPU.

    The sampler writes between `open` and `close`, and the trainer reads from then until `clear`. If a step does not fit
    in `max_bytes`, none of it is reused, because which part fits would depend on timing.
    """

    def __init__(self, model: Any, max_bytes: int) -> None:
        self._head, self._heads = model.head, model.config.num_attention_heads
        # Where in a row each output starts, in the order of cpu/decoder.c. Weights are found by their address, because
        # the halves of a fused one are views.
        self._linears: dict[int, tuple[int, Tensor | None]] = {}
        self._attention: list[int] = []
        self._width = 0
        for layer in model.blocks():
            for linear, rows in layer.matrices:
                if linear is layer.self_attn.output:
                    self._attention.append(self._width)
                    self._width += linear.in_features
                self._linears[linear.weight[rows].data_ptr()] = self._width, linear.bias
                self._width += len(linear.weight[rows])
        float32_values = len(self._head) + len(self._attention) * self._heads
        self._capacity = max_bytes // (self._width * self._head.itemsize + 4 * float32_values)
        self._has_outputs, self._has_logits = np.zeros((2, self._capacity), dtype=bool)
        self._outputs = self._logits = self._lse = torch.empty(0)
        self._find: FindSlot | None = None
        self.is_open = False

    def open(self) -> None:
        self.clear()
        self.is_open = True
        if not len(self._outputs):  # the OS commits only the pages that are written, and they serve every step
            self._outputs = native.empty(self._capacity, self._width, dtype=self._head.dtype)
            self._logits = native.empty(self._capacity, len(self._head))
            self._lse = native.empty(len(self._attention), self._capacity, self._heads)

    def close(self, find: FindSlot) -> None:
        """`find` searches the KV cache's prefix tree, which must not change any more."""
        self._find, self.is_open = find if self.is_open else None, False

    def clear(self) -> None:
        self._find, self.is_open = None, False
        self._has_outputs[:] = False

    def reserve(self, slots: NDArray[np.int64]) -> Tensor:
        """The C struct `Kept`, for the sampler to fill in these slots."""
        if self.is_open and slots.max() >= self._capacity:
            self.clear()
            self._outputs = self._logits = self._lse = torch.empty(0)
        if not self.is_open:
            return NOTHING_KEPT
        self._has_outputs[slots], self._has_logits[slots] = True, False
        return torch.tensor(native.struct(self._outputs, self._lse, self._capacity, self._width))

    def store_logits(self, slots: NDArray[np.int64], logits: Tensor) -> None:
        if self.is_open:
            self._logits.index_copy_(0, torch.from_numpy(slots), logits)
            self._has_logits[slots] = True

    def locate(self, keys: NDArray[np.integer], positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The slot of each token of a prefix tree in depth-first order, or `MISSING`, given their `cache_keys`."""
        if self._find is None:
            return np.full(len(keys), MISSING)
        path: list[int | None] = [-1]
        found = []
        for key, position in zip(keys.tolist(), positions.tolist(), strict=True):
            parent = path[position]
            path[position + 1 :] = [slot := None if parent is None else self._find(parent, key)]
            found.append(slot if slot is not None and slot < self._capacity and self._has_outputs[slot] else MISSING)
        return np.array(found)

    def discard(self, keys: NDArray[np.integer]) -> None:
        """Make the trainer compute this sequence itself."""
        slots = self.locate(keys, np.arange(len(keys)))
        self.invalidate(slots[slots != MISSING])

    def invalidate(self, slots: NDArray[np.int64]) -> None:
        self._has_outputs[slots[slots < self._capacity]] = False

    def reusing(self, slots: NDArray[np.int64]) -> AbstractContextManager[None]:
        """Within this context, the model must run on the tokens in these slots."""
        lookup = matmul.Lookup(partial(self._linear, slots), partial(self._attended, slots))
        return matmul.reusing(lookup if (slots != MISSING).any() else None)

    def _linear(self, slots: NDArray[np.int64], weight: Tensor) -> tuple[Tensor, NDArray[np.bool_]]:
        if weight is self._head:
            slots = np.where(self._has_logits[slots], slots, MISSING)
            return _gathered(self._logits, slots, 0, len(weight)), slots == MISSING
        start, bias = self._linears[weight.data_ptr()]
        out = _gathered(self._outputs, slots, start, len(weight))
        return out if bias is None else out.sub_(bias), slots == MISSING  # the trainer adds the bias again

    def _attended(self, slots: NDArray[np.int64], layer: int, width: int) -> tuple[Tensor, Tensor, NDArray[np.bool_]]:
        out = _gathered(self._outputs, slots, self._attention[layer], width)
        return out, self._lse[layer, torch.from_numpy(slots.clip(0))], slots == MISSING


def _gathered(source: Tensor, slots: NDArray[np.int64], start: int, width: int) -> Tensor:
    out, bf16 = native.empty(len(slots), width), int(source.dtype is torch.bfloat16)
    native.call("gather_rows", source, source.shape[1], start, torch.from_numpy(slots), out, *out.shape, bf16)
    return out
