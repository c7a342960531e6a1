"""Turn scored groups into a training batch, and log-probabilities into a loss."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from strop.algorithms.advantages import ESTIMATORS, Array, gae
from strop.algorithms.losses import LOSSES, Tokens, is_clipped, margin, reference_kl
from strop.algorithms.settings import SUPERVISED_LOSSES, ObjectiveSettings
from strop.algorithms.subsampling import subsample
from strop.core.batch import Batch, Sample
from strop.core.errors import StropError, UsageError, describe
from strop.core.functions import find_function
from strop.core.trace import Group, Trace, allowed_tokens, images_of, kept_tokens, routing_of


@dataclass(frozen=True)
class StepPlan:
    """A step's batch, and which rollouts it trains on. `advantages` has a list for each group.

    `trained` holds the rollouts that are in the batch. A rollout whose gradient would be 0, or that `train_fraction`
    passed over, is left out of `trained` and the batch, but still counts in the normaliser.
    """

    batch: Batch
    advantages: list[list[float | None]]
    trained: set[Trace]
    signal: float | None
    """The fraction of scored groups with a learning signal: rewards that differ, or a nonzero custom advantage."""


class _Rollout(NamedTuple):
    """A rollout to train on. `weight` is the loss weight of each of its tokens."""

    number: int
    group: int
    trace: Trace
    advantage: float
    weight: float


class Objective:
    """`max_tokens` and `temperature` are those that the rollouts are sampled with."""

    def __init__(self, settings: ObjectiveSettings, max_tokens: int, temperature: float = 1.0) -> None:
        self.settings = settings
        self._max_tokens = max_tokens
        self._temperature = temperature
        self._custom_advantage = None if settings.advantage in ESTIMATORS else custom_advantage(settings.advantage)
        self._custom_loss = None if settings.loss in LOSSES else custom_loss(settings.loss)

    def advantages(self, groups: Sequence[Group]) -> list[list[float | None]]:
        """An advantage for each trace of each group.

        Failed rollouts, and groups that dynamic sampling replaced, get None and are left out of the baseline.
        """
        scored = [[trace for trace in group.traces if not (trace.error or group.replaced)] for group in groups]
        if self._custom_advantage:
            parts = [self._custom_advantage(traces) for traces in scored]
        else:
            rewards = [np.array([trace.reward for trace in traces], dtype=np.float64) for traces in scored]
            parts = ESTIMATORS[self.settings.advantage](rewards) if groups else []
        values = (value for part in parts for value in part.tolist())
        return [[None if each.error or group.replaced else next(values) for each in group.traces] for group in groups]

    def plan(self, groups: Sequence[Group], seed: int = 0) -> StepPlan:
        """`seed` chooses the rollouts, if `train_fraction` is below 1."""
        settings, advantages = self.settings, self.advantages(groups)
        rollouts: list[_Rollout] = []
        normaliser = 0.0
        for number, (group, trace, advantage) in enumerate(self._counted(groups, advantages)):
            weight, share = self._normalise(trace.sampled_tokens)
            normaliser += share
            if advantage or settings.needs_every_rollout:  # otherwise its gradient is 0, so it is not run
                rollouts.append(_Rollout(number, group, trace, advantage, weight))
        if settings.train_fraction < 1 and rollouts:
            rollouts = self._subsampled(rollouts, seed)
        samples = [sample for rollout in rollouts for sample in _samples(rollout, settings)]
        batch = Batch(
            samples, normaliser, self._temperature, settings.minibatches, settings.epochs, settings.needs_old_logprobs
        )
        if self._custom_advantage:
            signals = [any(values) for values in advantages if any(value is not None for value in values)]
        else:
            signals = [spread > 0 for group in groups if (spread := group.spread) is not None]
        return StepPlan(batch, advantages, {each.trace for each in rollouts}, fmean(signals) if signals else None)

    def loss(self, tokens: Tokens) -> dict[str, Tensor]:
        """The per-token "loss", and per-token metrics."""
        settings, extras = self.settings, tokens._extras
        metrics: dict[str, Tensor] = {}
        terms: list[Tensor] = []
        if settings.advantage == "teacher":
            tokens = replace(tokens, advantages=extras["teacher"] - tokens.sampled_logprobs)
            metrics["teacher_kl"] = -tokens.advantages
        if settings.advantage == "gae":
            values = extras["values"]
            estimates, rewards, last = (x.detach().cpu().numpy() for x in (values, tokens.advantages, extras["last"]))
            tokens = replace(tokens, advantages=values.new_tensor(gae(estimates, rewards, last, settings.gae_lambda)))
            metrics["value_loss"] = (values - (values.detach() + tokens.advantages)).square() / 2
            terms.append(settings.value_loss * metrics["value_loss"])
        if settings.kl:
            metrics["kl"] = reference_kl(tokens)
            terms.append(settings.kl * metrics["kl"])
        if settings.entropy:
            terms.append(-settings.entropy * tokens.entropy)
        if settings.squared_log_ratio:
            terms.append(settings.squared_log_ratio * tokens.log_ratio.square())
        if settings.loss in LOSSES and settings.loss not in SUPERVISED_LOSSES:
            metrics["clip_fraction"] = is_clipped(tokens, settings).float()
        if settings.loss == "dpo":
            metrics["margin"] = margin(tokens, settings)
            metrics["accuracy"] = (metrics["margin"] > 0).float()
        own = self._custom_loss(tokens) if self._custom_loss else {"loss": LOSSES[settings.loss](tokens, settings)}
        return {**own, **metrics, "loss": sum(terms, own["loss"])}

    def _counted(
        self, groups: Sequence[Group], advantages: Sequence[Sequence[float | None]]
    ) -> Iterator[tuple[int, Trace, float]]:
        """The rollouts that count in the loss, each with its group's index and its advantage."""
        kept = [(group, values) for group, values in zip(groups, advantages, strict=True) if not group.replaced]
        for number, (group, values) in enumerate(kept):
            for trace, advantage in zip(group.traces, values, strict=True):
                left_out = trace.truncated and self.settings.mask_truncated
                if advantage is not None and trace.sampled_tokens and not left_out:
                    yield number, trace, advantage

    def _subsampled(self, rollouts: list[_Rollout], seed: int) -> list[_Rollout]:
        """A random `train_fraction` of the rollouts, reweighted so that the gradient is unbiased.

        A rollout of n tokens costs n, and its gradient's norm is about |advantage| × weight × √n. So the variance for a
        given cost is least with probabilities in proportion to |advantage| × weight. The order keeps each group's
        positive and negative advantages in balance, which preserves the effect of the baseline.
        """
        ordered = sorted(rollouts, key=lambda each: (each.group, each.advantage))
        sizes = np.array([abs(each.advantage) * each.weight for each in ordered])
        if self.settings.needs_every_rollout:  # part of the gradient does not depend on the advantage
            sizes += sizes.mean() or 1
        factors = zip(ordered, subsample(sizes, self.settings.train_fraction, seed).tolist(), strict=True)
        return [each._replace(weight=each.weight * factor) for each, factor in factors if factor]

    def _normalise(self, tokens: int) -> tuple[float, float]:
        """The loss weight of each of a rollout's tokens, and what the rollout adds to the batch's normaliser."""
        match self.settings.normaliser:
            case "tokens":
                return 1, tokens
            case "sequences":
                return 1 / tokens, 1
            case "max_tokens":
                return 1, self._max_tokens


def _samples(rollout: _Rollout, settings: ObjectiveSettings) -> Iterator[Sample]:
    number, group, trace, advantage, weight = rollout
    sequence, minibatch = number if settings.needs_whole_sequences else -1, group % settings.minibatches
    for branch in trace.branches:
        if len(trained := np.flatnonzero(branch.trained_mask)):
            ones, logprobs = np.ones(len(trained), dtype=np.float32), branch.logprobs[trained]
            sample = Sample(branch.token_ids, trained, ones * weight, ones * advantage, logprobs, sequence, minibatch)
            if sets := [among for node in branch.nodes for among in kept_tokens(node)]:
                sets = list(compress(sets, branch.trained_mask[branch.sampled_mask]))
                counts = np.array(list(map(len, sets)), dtype=np.int32)
                sample = replace(sample, kept_ids=np.concatenate(sets, dtype=np.int32), kept_counts=counts)
            yield replace(sample, routing=routing_of(branch), allowed=allowed_tokens(branch), images=images_of(branch))


def custom_advantage(name: str) -> Callable[[Sequence[Trace]], Array]:
    """Load a user's function that maps one group's scored traces to advantages, and check what it returns."""
    with _reporting_errors(name, "advantage"):
        function = find_function(name, "advantage")

    def advantage(traces: Sequence[Trace]) -> Array:
        with _reporting_errors(name, "advantage"):
            values = np.asarray(function(list(traces)) if traces else [], dtype=np.float64)
        if values.shape != (len(traces),) or not np.isfinite(values).all():
            raise UsageError(
                f'The advantage "{name}" returned {values.tolist()!r:.80} for {len(traces)} traces. '
                "It must return one finite number for each."
            )
        return values

    return advantage


def custom_loss(name: str) -> Callable[[Tokens], dict[str, Tensor]]:
    """Load a user's function that maps `Tokens` to per-token losses, or to a dict of those as "loss" and metrics."""
    with _reporting_errors(name, "loss"):
        function = find_function(name, "loss")

    def metric(key: str, value: object, like: Tensor) -> Tensor:
        if not isinstance(value, Tensor | int | float) or getattr(value, "shape", ()) not in ((), like.shape):
            raise UsageError(f'The loss "{name}" reports "{key}" as {value!r:.80}. Give a number, or one per token.')
        return torch.as_tensor(value, device=like.device).detach().float().expand_as(like)

    def loss(tokens: Tokens) -> dict[str, Tensor]:
        with _reporting_errors(name, "loss"):
            returned = function(tokens)
        reported = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        values = reported.pop("loss", returned)
        if not isinstance(values, Tensor) or values.shape != tokens.logprobs.shape:
            found = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else f"{values!r:.80}"
            raise UsageError(
                f'The loss "{name}" returned {found} for {len(tokens.logprobs)} tokens. It must return a tensor with '
                "a loss for each token, which objective.normaliser then sums."
            )
        if torch.is_grad_enabled() and not values.requires_grad:
            raise UsageError(f'The loss "{name}" has no gradient. It must depend on tokens.logprobs.')
        return {"loss": values, **{f"loss/{key}": metric(key, value, values) for key, value in reported.items()}}

    return loss


@contextmanager
def _reporting_errors(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (StropError, torch.OutOfMemoryError, KeyboardInterrupt):
        raise
    except BaseException as error:
        raise UsageError(f'The {kind} "{name}" raised {describe(error)}.') from error
