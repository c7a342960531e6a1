"""Keep Python's garbage collector from going over what is alive again and again."""

import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from strop.orchestrator.settings import RolloutSettings

ROLLOUTS_PER_WAIT = 20  # in flight, for each collection of young objects that a full collection waits for


@asynccontextmanager
async def collecting_for(settings: RolloutSettings) -> AsyncIterator[None]:
    """Space full collections by the number of rollouts in flight, which are alive and make each of them long.

    Young objects are collected as often as ever, and a small run keeps Python's own spacing. What was there before
    the run, which is mostly modules and tasks, is left out: each collection would spend a quarter of a second on it.
    """
    in_flight = settings.groups_per_step * settings.group_size * (settings.max_staleness + 1)
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, in_flight // ROLLOUTS_PER_WAIT))
    if freezing := not gc.get_freeze_count():  # else the program has frozen objects itself, and they must stay so
        gc.collect()  # or an earlier run's model could be kept for the whole of this one
        gc.freeze()
    try:
        yield
    finally:
        if freezing:
            gc.unfreeze()
        gc.set_threshold(young, middle, old)
