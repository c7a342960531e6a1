"""Activation checkpointing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


def recomputed(function: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
    """Call `function`, and keep only its inputs for the backward pass, which calls it again. It must not be random."""
    if not torch.is_grad_enabled():
        return function(*inputs, **options)
    return checkpoint(partial(function, **options), *inputs, use_reentrant=False, preserve_rng_state=False)
