"""The `[trainer]` and `[optimizer]` tables."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from strop.core.settings import Settings


class TrainerSettings(Settings):
    tokens_per_microbatch: PositiveInt | None = None
    """Positions in one forward and backward pass. It trades memory for speed, and does not change the gradient.
    By default 768 on a CPU and 4,096 on a GPU, or 1.5 times the step's longest sequence if that is more."""
    recompute: bool = False
    """Compute each layer's activations again in the backward pass: far less memory, and a third more time."""


class OptimizerSettings(Settings):
    name: Literal["adamw"] = "adamw"
    lr: NonNegativeFloat = 1e-5
    beta1: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.999, ge=0, lt=1)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    """Applies to matrices, not to norms and biases."""
    max_grad_norm: NonNegativeFloat = 1.0
    """A longer gradient is scaled down to this. 0 turns clipping off."""
    warmup_steps: NonNegativeInt = 0
    decay: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls between the warm-up and the end of the run."""
    min_lr: NonNegativeFloat = 0.0
    """What the rate decays towards."""
