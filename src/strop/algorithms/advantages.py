"""How much better each rollout did than the others of its group. Each is [group_size] -> [group_size]."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


def centred(rewards: Array) -> Array:
    """Each reward minus the mean of its group."""
    if np.ptp(rewards) == 0:  # the mean of equal floats can differ from them in the last bit
        return np.zeros_like(rewards)
    return rewards - rewards.mean()


def standardised(rewards: Array) -> Array:
    """The centred reward over the group's sample standard deviation."""
    if len(rewards) == 1:
        return np.zeros_like(rewards)
    return centred(rewards) / (rewards.std(ddof=1) + 1e-4)


ADVANTAGES = {"centred": centred, "standardised": standardised}
