"""The attention interface between a model and its caller, and the trainer's attention over packed prefix trees."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from strop.core.sampler import Routing
from strop.model.kernels import self_test
from strop.model.kernels.cpu import native
from strop.model.kernels.cpu.tree_attention import CpuTreeAttention
from strop.model.recompute import recomputed
from strop.model.recurrence import Convolution, DeltaInputs, SegmentedDeltaRule

if TYPE_CHECKING:
    from strop.model.kernels.triton.attention import TritonTreeAttention

BLOCK_TOKENS = 128

States = dict[tuple[int, str], Tensor]
"""What later tokens read of earlier ones, by layer and name: keys, values, convolution tails and recurrent states."""


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention settings. `sinks` holds an attention sink's logit for each head, as in gpt-oss."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sinks is None


class Attend(Protocol):
    """Everything that reads earlier tokens, or an earlier pass over the same tokens.

    The caller passes it to the model: `TreeAttention` in training, and `CacheAttention` in inference.
    """

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """query [tokens, heads, head_dim], key and value [tokens, kv_heads, head_dim] -> [tokens, heads, head_dim]."""

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        """A causal depthwise convolution of x [tokens, channels], by weight [width, channels]."""

    def delta_rule(self, layer: int, inputs: DeltaInputs) -> Tensor:
        """The gated delta rule's outputs: [tokens, heads, value_dim]."""

    def route(self, layer: int, chosen: Tensor) -> Tensor:
        """The experts to use, given those that the router chose: [tokens, experts per token]."""


@dataclass(frozen=True)
class AttentionMask:
    """Masked attention in PyTorch. `visible` and `distance` (in positions) are [batch, queries, keys]."""

    visible: Tensor
    distance: Tensor
    _biases: dict[tuple[int | None, torch.dtype], Tensor] = field(default_factory=dict)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """The arguments and the result are [batch, tokens, heads, head_dim]."""
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        bias, group = self._bias(spec.window, query.dtype), query.shape[1] // key.shape[1]
        plain = spec.is_plain
        if group > 1 and not (plain and query.is_cpu):  # on a GPU, masked SDPA lacks grouped-query attention
            key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1
        if plain:
            out = functional.scaled_dot_product_attention(
                query, key, value, bias, scale=spec.scale, enable_gqa=group > 1
            )
            return out.transpose(1, 2)
        scores = (query @ key.mT).float() * spec.scale
        if spec.softcap is not None:
            scores = torch.tanh(scores / spec.softcap) * spec.softcap
        scores = scores + bias
        if spec.sinks is not None:
            scores = torch.cat([scores, spec.sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
        return (scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value).transpose(1, 2)

    def _bias(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if (window, dtype) not in self._biases:
            visible = self.visible & (self.distance < window) if window else self.visible
            self._biases[window, dtype] = torch.where(visible, 0.0, -torch.inf).to(dtype)[:, None]
        return self._biases[window, dtype]


def attention_dtype(value: Tensor) -> torch.dtype:
    """On a CPU, torch's attention in bfloat16 is slower than in float32."""
    return torch.float32 if value.is_cpu else value.dtype


def attend_both_ways(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    """Attention of a sequence's last tokens to all of it, the later ones too, as within an image in Gemma 3."""
    positions = torch.arange(len(key), device=key.device)
    distance = (positions[-len(query) :, None] - positions)[None]
    mask = AttentionMask(torch.ones_like(distance, dtype=torch.bool), distance)
    return mask.attend(query[None], key[None].to(query.dtype), value[None].to(query.dtype), spec)[0]


class TreeAttention:
    """Each token attends to its ancestors and itself. Tokens are in depth-first order, and `positions` are depths.

    In that order, any ancestor of a block of tokens that lies before the block is an ancestor of its first token. So a
    block's keys are one path and the block itself, and no mask has to cover the whole batch.
    """

    def __init__(
        self,
        positions: NDArray[np.int64],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        replayed: Routing | None = None,
        prefix: Sequence[States] = (),
        keeps_states: bool = False,
        bidirectional: Sequence[range] = (),
    ) -> None:
        """`dtype` is the compute dtype. The CPU kernel uses it for every matmul except that of the scores.

        If `positions` start above 0, the tokens continue a prefix that ran earlier, and `prefix` holds the states of
        its parts in order. With `keeps_states`, the tokens are such a part themselves, and must not branch.
        `bidirectional` is that of `ImageInputs`.
        """
        self._bidirectional = bidirectional
        self._first = int(positions[0])
        self._positions = np.concatenate([np.arange(self._first), positions])  # with those of the prefix
        self._device, self._dtype, self._prefix, self._keeps_states = device, dtype, prefix, keeps_states
        self._replayed = None if replayed is None else torch.as_tensor(replayed, device=device)
        self._states: States | None = {} if keeps_states else None
        self.routed: dict[int, Tensor] = {}  # the experts that each layer used

    def take_states(self) -> States:
        """Call this once after the forward pass, even a failed one.

        With activation checkpointing, the states' graph refers to this object. Python cannot collect such a cycle.
        """
        states, self._states = self._states, None
        return states or {}

    def _keep(self, layer: int, **states: Tensor) -> None:
        if self._states is not None:
            self._states |= {(layer, name): state for name, state in states.items()}

    @cached_property
    def _cpu_kernel(self) -> CpuTreeAttention:
        return CpuTreeAttention(self._positions, self._dtype, self._first)

    @cached_property
    def _triton_kernel(self) -> "TritonTreeAttention":
        from strop.model.kernels.triton.attention import TritonTreeAttention

        return TritonTreeAttention(self._positions, self._device, self._first)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        dtype = attention_dtype(value)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        if self._keeps_states:
            key, value = key.contiguous(), value.contiguous()  # a view would keep the queries too
            self._keep(layer, key=key, value=value)
        earlier = [(part[layer, "key"], part[layer, "value"]) for part in self._prefix]
        out = self._causal(layer, query, key, value, spec, earlier)
        if not self._bidirectional:
            return out

        def both_ways(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = _joined(earlier, key, value)
            pairs = zip(self._bidirectional, self._bidirectional_paths, strict=True)
            return torch.cat(
                [attend_both_ways(query[list(rows)], keys[path], values[path], spec) for rows, path in pairs]
            )

        rows = torch.tensor([row for run in self._bidirectional for row in run], device=self._device)
        return out.index_copy(0, rows, recomputed(both_ways, query, key, value).to(out.dtype))

    @cached_property
    def _bidirectional_paths(self) -> list[Tensor]:
        """For each run, the indices of its last token and that token's ancestors, counting the prefix."""
        ends = (self._first + run.stop for run in self._bidirectional)
        return [torch.as_tensor(np.flatnonzero(self._subtree_ends[:end] >= end), device=self._device) for end in ends]

    def _causal(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        spec: AttentionSpec,
        earlier: Sequence[tuple[Tensor, Tensor]],
    ) -> Tensor:
        if (kernel := self._kernel(query, key, value, spec)) is None:
            return self._reference(query, key, value, spec, earlier)
        if not earlier and isinstance(kernel, CpuTreeAttention):
            return kernel.attend(query, key, value, spec.scale, spec.window, layer)
        if not earlier:
            return kernel.attend(query, key, value, spec.scale, spec.window)

        def after_prefix(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            """The kernels take a query for each key, and skip those of the prefix."""
            query = functional.pad(query, (0, 0, 0, 0, self._first, 0))
            key, value = _joined(earlier, key, value)
            return kernel.attend(query, key, value, spec.scale, spec.window)[self._first :].clone()

        # Otherwise each layer would keep four more tensors as long as the prefix.
        return recomputed(after_prefix, query, key, value)

    def _kernel(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> "CpuTreeAttention | TritonTreeAttention | None":
        if not (spec.is_plain and key.shape == value.shape):
            return None
        (_, heads, head_dim), kv_heads, device, dtype = query.shape, key.shape[1], query.device, query.dtype
        if self_test.applies(device, dtype) and _passes_self_test(device, dtype, heads, kv_heads, head_dim):
            return self._triton_kernel
        return self._cpu_kernel if native.accepts(head_dim, query) else None

    def _reference(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        spec: AttentionSpec,
        earlier: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> Tensor:
        """The blocks' keys and masks add up to a quadratic size, so the backward pass builds them again."""

        def attend(start: int, queries: Tensor, key: Tensor, value: Tensor) -> Tensor:
            mask, seen = self._block_mask(start, start + len(queries), spec.window)
            keys, values = (each.index_select(0, seen)[None] for each in _joined(earlier, key, value))
            padded = functional.pad(queries, (0, 0, 0, 0, 0, BLOCK_TOKENS - len(queries)))
            return mask.attend(padded[None], keys, values, spec)[0, : len(queries)]

        blocks = zip(range(self._first, len(self._positions), BLOCK_TOKENS), query.split(BLOCK_TOKENS), strict=True)
        return torch.cat([recomputed(partial(attend, start), queries, key, value) for start, queries in blocks])

    def _block_mask(self, start: int, end: int, window: int | None) -> tuple[AttentionMask, Tensor]:
        """A block's mask, and the indices of its keys. Both are padded, because MPS compiles a graph for each shape."""
        positions, ends = self._positions[:end], self._subtree_ends[:end]
        oldest = positions[start:].min() - window + 1 if window else 0
        keys = np.flatnonzero((ends > start) & (positions >= oldest))
        queries = np.arange(start, start + BLOCK_TOKENS).clip(max=end - 1)
        step = max(BLOCK_TOKENS, 2 ** (len(keys) - 1).bit_length() // 4)  # two lengths for each doubling
        columns = np.pad([keys, ends[keys], positions[keys]], ((0, 0), (0, -len(keys) % step)))
        arrays = *columns, queries, positions[queries]
        uploaded = torch.as_tensor(np.concatenate(arrays, dtype=np.int32), device=self._device)
        seen, seen_ends, seen_positions, rows, row_positions = uploaded.split([len(each) for each in arrays])
        visible = (seen <= rows[:, None]) & (rows[:, None] < seen_ends)
        return AttentionMask(visible[None], (row_positions[:, None] - seen_positions)[None]), seen.long()

    @cached_property
    def _subtree_ends(self) -> NDArray[np.int64]:
        """For each token, the first later one that is not its descendant."""
        ends = np.full(len(self._positions), len(self._positions))
        path: list[int] = []
        for index, depth in enumerate(self._positions.tolist()):
            while len(path) > depth:
                ends[path.pop()] = index
            path.append(index)
        return ends

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        # After the tokens' rows come those of the inputs before the roots, the latest first.
        tail = self._prefix[-1][layer, "tail"] if self._prefix else x.new_zeros(len(weight) - 1, x.shape[1])
        if self._keeps_states:
            self._keep(layer, tail=torch.cat([x[-len(weight) :].flip(0), tail])[: len(tail)])
        own = torch.arange(len(x) + len(tail), device=self._device)
        parents, taps = torch.cat([self._parents_on_device, own[len(x) + 1 :]]), [own[: len(x)]]
        while len(taps) < len(weight):
            taps.insert(0, parents[taps[0]])
        return Convolution.apply(torch.cat([x, tail]), weight, torch.stack(taps, dim=1))

    def delta_rule(self, layer: int, inputs: DeltaInputs) -> Tensor:
        roots = int(np.count_nonzero(self._positions == self._first))
        state = self._prefix[-1][layer, "state"] if self._prefix else inputs.key.new_zeros(())
        out, final_states = self._delta_rule(inputs, state.expand(roots, *inputs.state_shape))
        if self._keeps_states:
            self._keep(layer, state=final_states())
        return out

    def route(self, layer: int, chosen: Tensor) -> Tensor:
        """Router replay (arXiv 2510.11370). Rounding makes the router's choice differ from the sampler's at times."""
        if self._replayed is not None:
            chosen = torch.where(self._replayed[:, layer] < 0, chosen, self._replayed[:, layer])
        self.routed[layer] = chosen
        return chosen

    @cached_property
    def _parents(self) -> NDArray[np.int64]:
        """The index of each token's parent. For a root, it is the number of tokens. The prefix is not counted."""
        path, parents = {self._first - 1: len(self._positions) - self._first}, []
        for index, depth in enumerate(self._positions[self._first :].tolist()):
            parents.append(path[depth - 1])
            path[depth] = index
        return np.array(parents)

    @cached_property
    def _parents_on_device(self) -> Tensor:
        return torch.as_tensor(self._parents, device=self._device)

    @cached_property
    def _delta_rule(self) -> SegmentedDeltaRule:
        """A segment starts at each root, and at each child of a token that has several."""
        parents, roots = self._parents, self._parents == len(self._parents)
        is_start = roots | (np.bincount(parents)[parents] > 1)
        starts, segment_of = is_start.nonzero()[0], np.append(is_start.cumsum() - 1, -1)
        lengths = np.diff(starts, append=len(parents))
        return SegmentedDeltaRule(lengths, segment_of[parents[starts]], self._device, self._dtype)


def _joined(earlier: Sequence[tuple[Tensor, Tensor]], key: Tensor, value: Tensor) -> Sequence[Tensor]:
    """The keys and the values, each after those of the prefix."""
    return [torch.cat(parts) for parts in zip(*earlier, (key, value), strict=True)] if earlier else (key, value)


@self_test.once("The tree attention kernel")
def _passes_self_test(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int) -> self_test.Pairs:
    positions, scale = np.r_[0:70, 30:90, 0:9], dim**-0.5
    tree = TreeAttention(positions, device)
    inputs = self_test.noise(device, dtype, *((len(positions), n, dim) for n in (heads, kv_heads, kv_heads)))
    for window in (None, 40):
        kernel = partial(tree._triton_kernel.attend, scale=scale, window=window)
        yield from self_test.with_gradients(kernel, partial(tree._reference, spec=AttentionSpec(scale, window)), inputs)
