"""The KV cache, and attention over it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strop.core.sampler import Routing
from strop.inference.engine import torch_attention
from strop.inference.engine.scheduler import ScheduledBatch
from strop.inference.engine.state_cache import CacheRecurrence, StateCache
from strop.model.attention import AttentionSpec, attend_both_ways, attention_dtype
from strop.model.device import return_freed_memory
from strop.model.kernels import self_test
from strop.model.kernels.cpu import native
from strop.model.model import Model
from strop.model.recurrence import DeltaInputs

RETURNED_BYTES = 2**28  # on a CPU, the memory of an outgrown cache that is larger goes back to the OS


class CacheSizes:
    """The cache's bytes for one token, and for one recurrent state. They are measured by running the model."""

    @torch.inference_mode()
    def __init__(self, model: Model) -> None:
        self.token, self.state, self._dtype = 0, 0, model.dtype
        zero = torch.zeros(1, dtype=torch.long, device=model.device)
        model(zero, zero, self)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        self.token += (key.numel() + value.numel()) * _stored_dtype(value, self._dtype).itemsize
        return value.new_zeros(1, query.shape[1], value.shape[2])

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        self.state += x.nbytes * max(len(weight) - 1, 1)
        return x

    def delta_rule(self, layer: int, inputs: DeltaInputs) -> Tensor:
        self.state += inputs.key.nbytes * inputs.value.shape[2]
        return inputs.value

    def route(self, layer: int, chosen: Tensor) -> Tensor:
        self.token += chosen.numel() * torch.int16.itemsize
        return chosen


class KVCache:
    """Each layer's keys and values, as [kv_heads, slots, head_dim]. They grow on demand, up to `capacity` slots.

    With a mixture of experts, it also holds the experts that were chosen for each slot's token.
    """

    def __init__(self, capacity: int, state_rows: int = 0, dtype: torch.dtype = torch.float32) -> None:
        """`dtype` is the compute dtype."""
        self.states, self._dtype = StateCache(state_rows, dtype), dtype
        self._experts: dict[int, Tensor] = {}  # each layer's, as [1, slots, experts per token]
        self._capacity = capacity
        self._size = 0
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._addresses: dict[int, Tensor] = {}

    def reserve(self, slots: int) -> None:
        if slots > self._size:
            size = max(1 << slots.bit_length(), 1024)
            # Outgrown buffers stay in the allocator's memory, so none may be nearly as large as the last.
            self._size = self._capacity if 3 * size > self._capacity else size
            outgrown = sum(each.nbytes for pair in self._layers.values() for each in pair if each.is_cpu)
            for layer in self._layers:  # a CUDA graph runs no Python that could grow them later
                self.layer(layer, *(each.transpose(0, 1) for each in self._layers[layer]))
                if outgrown > RETURNED_BYTES:
                    return_freed_memory()

    def free(self) -> None:
        """Give back all the memory but that of the addresses, which are not valid until the next `reserve`."""
        self.states.free()
        self._size, self._experts = 0, {}
        self._layers = {layer: (k[:, :0].clone(), v[:, :0].clone()) for layer, (k, v) in self._layers.items()}

    def address(self, layer: int) -> Tensor:
        """On the device: the pointers to a layer's keys and values, and its number of slots.

        The Triton kernels find the cache through this, so a CUDA graph stays valid when the cache grows or is freed.
        """
        if layer not in self._addresses:
            keys, values = self._layers[layer]
            self._addresses[layer] = _address_of(keys, values).to(keys.device)
        return self._addresses[layer]

    def attend(
        self,
        slots: Tensor,
        index: Sequence[Tensor],
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        spec: AttentionSpec,
    ) -> Tensor:
        """Store the tokens' keys and values, and attend, by the Triton kernels. `index` is that of `CacheAttention`."""
        from strop.model.kernels.triton import attention

        keys, _ = self.layer(layer, key, value)
        query, key, value = (each.to(keys.dtype) for each in (query, key, value))
        attention.write_cache(key, value, self.address(layer), slots)
        return attention.cache_attention(query, self.address(layer), len(keys), index, spec.scale, spec.window)

    @property
    def scratch(self) -> int:
        """A spare slot after the reserved ones, which padding tokens write to."""
        return self._size

    def store(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Write the tokens' keys and values to their slots, and return the layer's whole cache."""
        keys, values = self.layer(layer, key, value)
        keys.index_copy_(1, slots, key.to(keys.dtype).transpose(0, 1))
        values.index_copy_(1, slots, value.to(keys.dtype).transpose(0, 1))
        return keys, values

    def layer(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's cache, grown to the reserved size. `key` and `value` give only the shapes and the dtype."""
        keys, values = self._layers.get(layer, (None, None))
        if keys is None or values is None or keys.shape[1] <= self.scratch:
            dtype = _stored_dtype(value, self._dtype)
            keys, values = self._layers[layer] = self._grown(keys, key, dtype), self._grown(values, value, dtype)
            if layer in self._addresses:
                self._addresses[layer].copy_(_address_of(keys, values))
        return keys, values

    def store_experts(self, layer: int, slots: Tensor, chosen: Tensor) -> None:
        if (experts := self._experts.get(layer)) is None or experts.shape[1] <= self.scratch:
            experts = self._experts[layer] = self._grown(experts, chosen[:, None], torch.int16)
        experts[0, slots] = chosen.to(torch.int16)

    def routing(self, slots: NDArray[np.int64], layers: int) -> Routing:
        first = next(iter(self._experts.values()))
        routing, index = (
            first.new_full((len(slots), layers, first.shape[2]), -1),
            torch.as_tensor(slots).to(first.device),
        )
        for layer, experts in self._experts.items():
            routing[:, layer] = experts[0, index]
        return routing.cpu().numpy()

    def _grown(self, old: Tensor | None, like: Tensor, dtype: torch.dtype) -> Tensor:
        # On a GPU, PyTorch's attention reads unwritten slots too, and no mask would hide a NaN there.
        allocate = like.new_zeros if torch_attention.is_gpu(like.device) else like.new_empty
        new = allocate(like.shape[1], self.scratch + 1, like.shape[2], dtype=dtype)
        if old is not None:
            new[:, : old.shape[1]] = old
        return new


def _stored_dtype(value: Tensor, compute_dtype: torch.dtype) -> torch.dtype:
    """On a CPU, the matmul kernels return float32 whatever the compute dtype."""
    return compute_dtype if value.is_cpu else value.dtype


def _address_of(keys: Tensor, values: Tensor) -> Tensor:
    return torch.tensor([keys.data_ptr(), values.data_ptr(), keys.shape[1]])


class CacheAttention:
    """Attention for one batch. All keys are stored first, so a token's prefix may be in the same batch."""

    def __init__(
        self, cache: KVCache, batch: ScheduledBatch, device: torch.device, bidirectional: Sequence[range] = ()
    ) -> None:
        """`bidirectional` is that of `ImageInputs`."""
        self.cache, self._device, self._bidirectional = cache, device, bidirectional
        self._counts = np.array([count for count, _ in batch.spans])
        lengths = np.array([len(slots) for _, slots in batch.spans])
        # Token i attends to slots table[starts[i]] to table[starts[i] + positions[i]], the last of which is its own.
        self._table = np.concatenate([slots for _, slots in batch.spans])
        self._starts = np.repeat(lengths.cumsum() - lengths, self._counts)
        self._positions = np.arange(len(batch.tokens)) + np.repeat(lengths - self._counts.cumsum(), self._counts)
        self._state_rows = batch.state_rows
        cache.reserve(int(self._table.max()) + 1)
        self.index = [torch.from_numpy(x) for x in (self._table, self._starts, self._positions)]

    @cached_property
    def positions(self) -> Tensor:
        return self._tensor(self._positions)

    @cached_property
    def slots(self) -> Tensor:
        return self._tensor(self._table[self._starts + self._positions])

    @cached_property
    def _device_index(self) -> list[Tensor]:
        return [self._tensor(self._table), self._tensor(self._starts), self.positions]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        out = self._causal(layer, query, key, value, spec)
        for run in self._bidirectional:
            start, rows = self._starts[run[-1]], slice(run.start, run.stop)
            path = self._tensor(self._table[start : start + self._positions[run[-1]] + 1])
            keys, values = (each[:, path].transpose(0, 1) for each in self.cache.layer(layer, key, value))
            out[rows] = attend_both_ways(query[rows].to(out.dtype), keys, values, spec)
        return out

    def _causal(self, layer: int, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        (tokens, heads, head_dim), dtype = query.shape, attention_dtype(value)
        plain = spec.is_plain and key.shape == value.shape
        if plain and has_kernel(query.device, dtype, heads, key.shape[1], head_dim):
            return self._triton(layer, query, key, value, spec)
        keys, values = self.cache.store(layer, self.slots, key, value)
        query = query.to(dtype)
        if plain and native.accepts(head_dim, query):
            out = query.new_empty(query.shape)
            sizes = tokens, len(keys), heads // len(keys), head_dim, keys.shape[1], spec.window or 0
            bf16 = int(keys.dtype is torch.bfloat16)
            native.call("cache_attention", query, keys, values, *self.index, out, 0, *sizes, bf16, float(spec.scale))
            return out
        return self._reference(query, keys, values, spec)

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        return self._recurrence.convolve(layer, x, weight)

    def delta_rule(self, layer: int, inputs: DeltaInputs) -> Tensor:
        return self._recurrence.delta_rule(layer, inputs)

    def route(self, layer: int, chosen: Tensor) -> Tensor:
        self.cache.store_experts(layer, self.slots, chosen)
        return chosen

    @cached_property
    def _recurrence(self) -> CacheRecurrence:
        return CacheRecurrence(self.cache.states, self._counts, self._state_rows, self._device)

    def _triton(self, layer: int, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        return self.cache.attend(self.slots, self._device_index, layer, query, key, value, spec)

    @cached_property
    def _reference(self) -> torch_attention.TorchAttention:
        return torch_attention.TorchAttention(self._counts, self._table, self._starts, self._positions, self._device)

    def _tensor(self, array: NDArray[np.int64]) -> Tensor:
        return torch.as_tensor(array, device=self._device)


def has_kernel(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, head_dim: int) -> bool:
    """Whether the Triton kernel can be used for heads of this shape."""
    return self_test.applies(device, dtype) and _passes_self_test(device, dtype, heads, kv_heads, head_dim)


@self_test.once("The KV cache attention kernel")
def _passes_self_test(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int) -> self_test.Pairs:
    slots = np.arange(150) * 7 % 150
    batch = ScheduledBatch([0] * 21, [(1, slots), (19, slots[:70]), (1, slots[99:100])])
    attend = CacheAttention(KVCache(150), batch, device)
    earlier = self_test.noise(device, dtype, *[(150, kv_heads, dim)] * 2)
    query, key, value = self_test.noise(device, dtype, *((21, count, dim) for count in (heads, kv_heads, kv_heads)))
    for layer, spec in enumerate([AttentionSpec(dim**-0.5), AttentionSpec(dim**-0.5, window=40)]):
        attend.cache.store(layer, attend._tensor(slots), *earlier)
        found = attend._triton(layer, query, key, value, spec)
        keys, values = attend.cache.store(layer, attend.slots, key, value)
        yield found, attend._reference(query.float(), keys.float(), values.float(), spec)
