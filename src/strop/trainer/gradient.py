"""The forward and backward pass of one micro-batch."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strop.algorithms.losses import Loss, Tokens
from strop.core.batch import Batch
from strop.core.errors import RunError
from strop.core.masks import Mask
from strop.core.sampler import Routing
from strop.model.activations import MISSING, ActivationCache
from strop.model.kernels import ops
from strop.model.model import Model
from strop.model.recompute import recomputed
from strop.trainer.packing import PADDING, Pack
from strop.trainer.prefixes import PrefixCache, Reuse

CHUNK_LOGITS = 2**24
KEPT_CHUNKS = 3  # the first 3 chunks keep their logits (64 MiB each) for the backward pass; later chunks recompute them
BANNED_LOGIT = -1e30  # with -inf, the entropy would be NaN


class Measured(NamedTuple):
    """A micro-batch's log-probabilities, the sums for its metrics, and the tokens of each expert in each layer."""

    logprobs: Tensor
    sums: dict[str, float]
    expert_loads: NDArray[np.int64]


@dataclass(frozen=True)
class Gradient:
    """`entropies` says whether the loss needs entropies, which take longer than log-probabilities alone.

    `chunk_logits` is how many logits are computed at once. `activations` are those of a sampler that shares the model.
    """

    model: Model
    loss: Loss
    entropies: bool = False
    chunk_logits: int | None = None
    activations: ActivationCache | None = None

    def add(self, pack: Pack, others: Mapping[str, Tensor], batch: Batch, ranks: int, cache: PrefixCache) -> Measured:
        """Accumulate a micro-batch's gradient, if autograd is on.

        `others` holds the targets' log-probabilities under the reference model, the teacher and the old policy.
        The gradient of a micro-batch with `prefixes` is complete only once `cache` is closed.
        """
        reuse, is_computed = self._reuse(pack)
        hidden, computed, routed = cache.forward(pack, self._routing(pack), reuse)
        outputs = token_logprobs(self.model, pack, batch.temperature, self.entropies, hidden, self.chunk_logits, reuse)
        del hidden  # so that the backward pass can free it
        experts = self.model.mixture.experts if self.model.mixture else 0
        loads = np.array([each.flatten().bincount(minlength=experts).tolist() for each in routed])
        if pack is PADDING:
            _backward(torch.stack([output.sum() for output in outputs.values()]).sum() * 0)
            return Measured(outputs["logprobs"].detach(), {}, 0 * loads)
        tensor = partial(torch.as_tensor, device=self.model.device)
        logprobs, weights = outputs.pop("logprobs"), tensor(pack.column("weights"))
        extras = {name: tensor(values) for name, values in others.items()} | outputs | {"last": tensor(pack.last)}
        columns = tensor(pack.column("logprobs")), tensor(pack.column("advantages")), tensor(pack.sequences)
        tokens = Tokens(logprobs, *columns, extras)
        metrics = dict(self.loss(tokens))
        loss = (metrics.pop("loss") * weights).sum() / batch.normaliser
        _backward(loss * ranks)  # FSDP averages the ranks' gradients, but the loss is a sum over ranks

        log_ratio = tokens.log_ratio.detach()
        sums = {"loss": loss.item(), "tokens/trained": len(logprobs), "tokens/computed": computed}
        metrics["mismatch_kl"] = log_ratio.expm1() - log_ratio
        unweighted = {"mismatch_kl": tensor(is_computed).to(weights), "clip_fraction": torch.ones_like(weights)}
        for name, values in metrics.items():
            metric_weights = unweighted.get(name, weights)
            sums |= {
                name: (values.detach() * metric_weights).sum().item(),
                f"{name}/weight": metric_weights.sum().item(),
            }
        return Measured(logprobs.detach(), sums, loads)

    def _reuse(self, pack: Pack) -> tuple[Reuse, NDArray[np.bool_]]:
        """Also returns, for each target, whether the trainer computes its logits itself."""
        if not (activations := self.activations):
            return nullcontext, np.ones(len(pack.logit_indices), dtype=bool)
        slots = activations.locate(pack.keys, pack.positions)
        return lambda rows: activations.reusing(slots[rows]), slots[pack.logit_indices] == MISSING

    def _routing(self, pack: Pack) -> Routing | None:
        if not (mixture := self.model.mixture) or (routing := pack.routing) is None:
            return None
        if (
            routing.shape[1:] != (len(self.model.blocks()), mixture.experts_per_token)
            or routing.max() >= mixture.experts
        ):
            raise RunError("The sampler's routing does not fit the model. Set trainer.router_replay = false.")
        return routing


def _backward(loss: Tensor) -> None:
    if torch.is_grad_enabled():
        loss.backward()


def token_logprobs(
    model: Model,
    pack: Pack,
    temperature: float,
    entropies: bool = False,
    hidden: Tensor | None = None,
    chunk_logits: int | None = None,
    reuse: Reuse = nullcontext,
) -> dict[str, Tensor]:
    """For each target: "logprobs", "entropies" if asked for, and "values" if the model has a value head.

    Logits are computed in chunks, so those of the whole micro-batch are never in memory. If the sampler drew a target
    from a part of the vocabulary, the probabilities here are normalised over that same part.
    `hidden` is from `PrefixCache.forward`, if the caller has run that.
    """
    tensor = partial(torch.as_tensor, device=model.device)
    hidden = PrefixCache(model).forward(pack).hidden if hidden is None else hidden

    def gather(states: Tensor, own: slice, rows: Tensor, targets: Tensor, *kept: Tensor) -> Tensor:
        with reuse(indices[own]):
            logits = model.logits(states)
        if kept:  # these sets are within the masks
            return _among_kept(logits, rows, targets, *kept, temperature=temperature, entropies=entropies)
        ops.mask_logits(logits.detach(), masks[own], BANNED_LOGIT)  # the softmax gives those logits no gradient anyway
        if not entropies:
            return _GatherLogprobs.apply(logits, rows, targets, temperature)[:, None]
        logprobs = (logits / temperature).log_softmax(-1)
        return torch.stack([logprobs[rows, targets], -(logprobs.exp() * logprobs).sum(-1)[rows]], dim=1)

    # Where the tree branches, one token predicts several targets. Its logits are computed once.
    indices, row_of_target = np.unique(pack.logit_indices, return_inverse=True)
    masks: list[Mask] = []
    if allowed := pack.allowed:  # unless the targets have different masks
        rows: dict[tuple[int, Mask], int] = {}
        pairs = zip(row_of_target.tolist(), allowed, strict=True)
        row_of_target = np.array([rows.setdefault(pair, len(rows)) for pair in pairs])
        repeated, masks = [row for row, _ in rows], [mask for _, mask in rows]
        hidden, indices = hidden.index_select(0, tensor(repeated)), indices[repeated]
    size = max(1, (chunk_logits or CHUNK_LOGITS) // model.vocabulary_size)
    chunk_of_target, targets, sets = row_of_target // size, pack.targets, pack.kept
    pieces = []
    for chunk, states in enumerate(hidden.split(size)):
        chosen = chunk_of_target == chunk
        own = slice(chunk * size, (chunk + 1) * size)
        arguments: list[Any] = [states, own, tensor(row_of_target[chosen] % size), tensor(targets[chosen])]
        if sets:
            ids, counts = sets
            arguments += [tensor(ids[chosen.repeat(counts)]).long(), tensor(counts[chosen]).long()]
        pieces.append(gather(*arguments) if chunk < KEPT_CHUNKS else recomputed(gather, *arguments))
    columns = torch.cat(pieces)[tensor(chunk_of_target.argsort(kind="stable").argsort())].unbind(1)
    outputs = dict(zip(("logprobs", "entropies"), columns, strict=False))
    if model.value_head is not None:
        outputs["values"] = model.values(hidden.index_select(0, tensor(row_of_target)))
    return outputs


def _among_kept(
    logits: Tensor, rows: Tensor, targets: Tensor, ids: Tensor, counts: Tensor, *, temperature: float, entropies: bool
) -> Tensor:
    """A softmax over each target's own set of tokens. `ids` holds the sets in turn, and `counts` their sizes."""
    owners = torch.repeat_interleave(counts)
    kept = logits.flatten().index_select(0, rows[owners] * logits.shape[1] + ids) / temperature
    zeros = kept.new_zeros(len(targets))
    kept = kept - zeros.scatter_reduce(0, owners, kept.detach(), "amax", include_self=False)[owners]
    logprobs = kept - zeros.index_add(0, owners, kept.exp()).log().index_select(0, owners)
    columns = [logprobs[ids == targets[owners]]]
    if entropies:
        columns.append(-zeros.index_add(0, owners, logprobs.exp() * logprobs))
    return torch.stack(columns, dim=1)


class _GatherLogprobs(torch.autograd.Function):
    """log_softmax(logits / temperature)[rows, targets], reusing the logits' buffer for the gradient.

    Plain autograd would need three buffers of that size.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
        maxima, sums = ops.block_exp_sums(logits, temperature)
        total = sums.sum(-1)
        ctx.save_for_backward(logits, maxima, total, rows, targets)
        ctx.temperature = temperature
        return (logits[rows, targets] - maxima[rows]) / temperature - total.log()[rows]

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None, None]:
        logits, maxima, total, rows, targets = ctx.saved_tensors
        dout = dout / ctx.temperature
        factors = -dout.new_zeros(len(logits)).index_add_(0, rows, dout) / total
        dlogits = ops.scaled_exp(logits, maxima, factors, ctx.temperature)
        dlogits.view(-1).index_add_(0, rows * dlogits.shape[1] + targets, dout)
        return dlogits, None, None, None
