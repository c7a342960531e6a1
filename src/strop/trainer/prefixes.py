"""Run a prefix once for all the micro-batches that share it (arXiv 2606.01143).

The prefix's forward pass keeps its graph. The micro-batches read detached copies of its keys, values and other states,
which accumulate gradients. After the last of them, one backward pass carries those gradients through the prefix.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from strop.core.sampler import Routing
from strop.model.attention import States, TreeAttention
from strop.model.decoder import Decoder
from strop.model.model import Model
from strop.model.vision import Segment
from strop.trainer.packing import Pack, Prefix, PrefixOverhead

HIDDEN = -1, "hidden"  # among a prefix's states: the model's output, for the targets that the prefix predicts
Reuse = Callable[[Any], AbstractContextManager[object]]
"""Given an index into a micro-batch's tokens, a context in which matmuls over them use the sampler's outputs."""


class Forward(NamedTuple):
    """A micro-batch's forward pass, with that of any prefix that it was the first to need."""

    hidden: Tensor
    """The final hidden states of the distinct `logit_indices`, in increasing order."""
    computed_tokens: int
    routed: list[Tensor]
    """For each layer with experts, those that the computed tokens used."""


@dataclass(frozen=True)
class _Cached:
    prefix: Prefix
    attached: States
    detached: States


class PrefixCache:
    """Give `forward` the micro-batches in order, each after the backward pass of the last. Then call `close`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._stack: list[_Cached] = []

    def forward(self, pack: Pack, routing: Routing | None = None, reuse: Reuse = nullcontext) -> Forward:
        while self._stack and self._stack[-1].prefix not in pack.prefixes:
            self._pop()
        computed = len(pack.tokens) - self._depth
        routed = [self._push(pack, routing, reuse, prefix) for prefix in pack.prefixes[len(self._stack) :]]
        outputs, own_routed = self._run(pack, routing, reuse, len(pack.tokens), keeps_states=False)

        parts = [*(each.detached[HIDDEN] for each in self._stack), outputs[HIDDEN]]
        starts, rows = [0, *(prefix.end for prefix in pack.prefixes)], np.unique(pack.logit_indices)
        hidden = [
            part.index_select(0, torch.as_tensor(own - start, device=self._model.device))
            for part, start, own in zip(parts, starts, np.split(rows, rows.searchsorted(starts[1:])), strict=True)
            if len(own)
        ]
        by_layer = [torch.cat(layer) for layer in zip(*routed, own_routed, strict=True)]
        return Forward(torch.cat(hidden) if len(hidden) > 1 else hidden[0], computed, by_layer)

    def close(self) -> None:
        """Run the backward passes of the prefixes that are left."""
        while self._stack:
            self._pop()

    @property
    def _depth(self) -> int:
        return self._stack[-1].prefix.end if self._stack else 0

    def _run(
        self, pack: Pack, routing: Routing | None, reuse: Reuse, end: int, keeps_states: bool
    ) -> tuple[States, list[Tensor]]:
        """Run the tokens from the end of the cached prefixes up to `end`."""
        model, span, prefix = self._model, slice(self._depth, end), [each.detached for each in self._stack]
        replayed = None if routing is None else routing[span]
        images = model.image_inputs(list(_segments(pack, span))) if model.vision else None
        bidirectional = images.bidirectional if images else ()
        attend = TreeAttention(
            pack.positions[span], model.device, model.dtype, replayed, prefix, keeps_states, bidirectional
        )
        inputs = (torch.as_tensor(each[span], device=model.device) for each in (pack.tokens, pack.positions))
        try:
            with reuse(span):
                hidden = model(*inputs, attend, images)
        finally:
            states = attend.take_states()
        return states | {HIDDEN: hidden}, list(attend.routed.values())

    def _push(self, pack: Pack, routing: Routing | None, reuse: Reuse, prefix: Prefix) -> list[Tensor]:
        attached, routed = self._run(pack, routing, reuse, prefix.end, keeps_states=True)
        detached = {name: state.detach().requires_grad_(state.requires_grad) for name, state in attached.items()}
        for state in detached.values():
            if state.requires_grad:  # autograd would adopt the first gradient, which is a view of a larger tensor
                state.grad = torch.zeros_like(state)
        self._stack.append(_Cached(prefix, attached, detached))
        return routed

    def _pop(self) -> None:
        cached = self._stack.pop()
        gradients = {name: state.grad for name, state in cached.detached.items() if state.grad is not None}
        if gradients:
            torch.autograd.backward([cached.attached[name] for name in gradients], list(gradients.values()))


def _segments(pack: Pack, rows: slice) -> Iterator[Segment]:
    """The parts of the samples that these rows of the micro-batch hold."""
    first_row = 0
    for sample, start in zip(pack.samples, pack.shared, strict=True):
        end, offset = int(sample.trained[-1]), start - first_row
        first, last = max(start, rows.start + offset), min(end, rows.stop + offset)
        if first < last:
            yield Segment(sample.token_ids, sample.images, first, last)
        first_row += end - start


@torch.no_grad()
def prefix_overhead(model: Model, recompute: bool) -> PrefixOverhead:
    """An estimate that errs on the high side.

    A cached prefix adds the gradients of its states. With activation checkpointing it also adds the states themselves,
    which are otherwise among the activations.
    """
    # Configurations name their sizes in many ways, so one token is run to measure them.
    attend = TreeAttention(np.zeros(1, dtype=np.int64), model.device, model.dtype, keeps_states=True)
    zero = torch.zeros(1, dtype=torch.long, device=model.device)
    hidden, states = model(zero, zero, attend).numel(), attend.take_states()
    keys_and_values = sum(state.nbytes for (_, name), state in states.items() if name in ("key", "value"))
    recurrent = sum(state.nbytes for state in states.values()) - keys_and_values
    layers, residual = len(model.blocks()) or 1, hidden * (4 if isinstance(model, Decoder) else model.dtype.itemsize)
    # A layer saves at least its norms' inputs, the queries, keys, values and output of attention, and two of the MLP's
    # inner activations, which are at least twice as wide as the model.
    layer = 2 * residual + keys_and_values / layers + 6 * hidden * model.dtype.itemsize
    activations = layers * residual + layer if recompute else layers * layer
    per_token = keys_and_values * (2 if recompute else 1) + 2 * residual
    # A recurrent state counts as itself, its accumulated gradient, and one micro-batch's gradient.
    return PrefixOverhead(per_token / activations, 3 * recurrent / activations)
