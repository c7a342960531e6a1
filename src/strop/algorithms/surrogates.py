"""The loss of each trained token. π is the policy being trained, μ the one that sampled, and ρ = π / μ."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from strop.algorithms.settings import ObjectiveSettings


@dataclass(frozen=True)
class Tokens:
    """Trained tokens, each field [tokens]. Only `logprobs`, which is log π, has a gradient."""

    logprobs: Tensor
    sampled_logprobs: Tensor
    advantages: Tensor

    @property
    def log_ratio(self) -> Tensor:
        """log ρ. It is bounded, as an infinite ρ would make a NaN even where its gradient is clipped away."""
        return (self.logprobs - self.sampled_logprobs).clamp(-20, 20)


Loss = Callable[[Tokens], Tensor]


def clipped(tokens: Tokens, settings: ObjectiveSettings) -> Tensor:
    """−min(ρA, clip(ρ)A): no gradient once a token has moved far enough in the direction of its advantage."""
    ratio = tokens.log_ratio.exp()
    bounded = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    return -torch.minimum(ratio * tokens.advantages, bounded * tokens.advantages)


def weighted(tokens: Tokens, settings: ObjectiveSettings) -> Tensor:
    """−ρA: the importance-weighted policy gradient."""
    return -tokens.log_ratio.exp() * tokens.advantages


SURROGATES = {"clipped": clipped, "weighted": weighted}
