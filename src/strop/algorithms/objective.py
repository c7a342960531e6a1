"""From scored groups to a batch, and from log-probabilities to a loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from strop.algorithms.advantages import ADVANTAGES
from strop.algorithms.settings import ObjectiveSettings
from strop.algorithms.surrogates import SURROGATES, Tokens
from strop.core.batch import Batch, Sample
from strop.core.trace import Group, Trace


@dataclass(frozen=True)
class Objective:
    """`max_tokens` and `temperature` are those that the rollouts are sampled with."""

    settings: ObjectiveSettings
    max_tokens: int
    temperature: float = 1.0

    def advantages(self, group: Group) -> list[float | None]:
        """One for each trace. A failed rollout has none, and is no part of the others' baseline."""
        rewards = np.array([trace.reward for trace in group.traces if trace.error is None], dtype=np.float64)
        values = iter(ADVANTAGES[self.settings.advantage](rewards).tolist() if len(rewards) else [])
        return [None if trace.error else next(values) for trace in group.traces]

    def batch(self, groups: Sequence[Group]) -> Batch:
        samples: list[Sample] = []
        normaliser = 0.0
        for group in groups:
            for trace, advantage in zip(group.traces, self.advantages(group), strict=True):
                if advantage is None or not (tokens := trace.sampled_tokens):
                    continue
                weight, share = self._normalise(tokens)
                normaliser += share
                if advantage:  # without one the gradient is 0, so the rollout need only count in the normaliser
                    samples += _samples(trace, weight, advantage)
        return Batch(samples, normaliser, self.temperature)

    def loss(self, tokens: Tokens) -> Tensor:
        return SURROGATES[self.settings.surrogate](tokens, self.settings)

    def _normalise(self, tokens: int) -> tuple[float, float]:
        """The weight of each of a rollout's tokens, and what the rollout adds to the step's divisor."""
        match self.settings.normaliser:
            case "tokens":
                return 1, tokens
            case "sequences":
                return 1 / tokens, 1
            case "max_tokens":
                return 1, self.max_tokens


def _samples(trace: Trace, weight: float, advantage: float) -> list[Sample]:
    samples = []
    for branch in trace.branches:
        if len(trained := np.flatnonzero(branch.trained_mask)):
            ones = np.ones(len(trained), dtype=np.float32)
            samples.append(Sample(branch.token_ids, trained, ones * weight, ones * advantage, branch.logprobs[trained]))
    return samples
