"""Training tasks and evaluation tasks that share no prompt."""

import hashlib
import logging
import math
import random
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np

from strop.core.errors import UsageError
from strop.core.sampler import derive_seed
from strop.core.task import Task, label_of

log = logging.getLogger("strop")

Splits = tuple[list[Task], list[Task]]

HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 500
GENERATED_EVAL_COUNT = 256


def hold_out(tasks: Sequence[Task], count: int | None = None) -> Splits:
    """Set `count` prompts aside for evaluation: by default a tenth of them, and at most 500.

    They are those with the lowest digests, so neither the choice nor its order depends on the order of the rows.
    """
    digests = np.fromiter(map(_digest, tasks), np.uint64)
    distinct = np.unique(digests)  # sorted
    if count is None:
        count = min(math.ceil(HELD_OUT_SHARE * len(distinct)), MOST_HELD_OUT, len(distinct) - 1)
    if count > len(distinct):
        raise UsageError(f"eval_count is {count:,}, but there are only {len(distinct):,} different prompts. Lower it.")
    chosen = np.isin(digests, distinct[:count])
    return list(compress(tasks, ~chosen)), sorted(compress(tasks, chosen), key=lambda task: (_digest(task), task.id))


def without_overlap(tasks: Sequence[Task], eval_tasks: list[Task]) -> Splits:
    """The two sides, after the training tasks whose prompt is also evaluated are taken out."""
    evaluated = set(map(_digest, eval_tasks))
    training: list[Task] = []
    leaked: list[Task] = []
    for task in tasks:
        (leaked if _digest(task) in evaluated else training).append(task)
    if leaked:
        log.warning(
            "%s is also an evaluation task, so it is not trained on (%d such in all).", label_of(leaked[0]), len(leaked)
        )
    return training, eval_tasks


def generate(make: Callable[[random.Random], Task], count: int, eval_count: int | None, seed: int) -> Splits:
    """Random tasks, no two with the same answer. The evaluation tasks come first, so `count` does not change them."""
    eval_count = GENERATED_EVAL_COUNT if eval_count is None else eval_count
    rng = random.Random(derive_seed("tasks", seed))
    tasks: dict[str, Task] = {}
    repeats = 0
    while len(tasks) < eval_count + count:
        task = make(rng)
        repeats = 0 if tasks.setdefault(repr(task.answer), task) is task else repeats + 1
        if repeats > 100:
            raise UsageError(f"Only {len(tasks):,} different tasks could be made. Lower count or eval_count.")
    made = list(tasks.values())
    return made[eval_count:], made[:eval_count]


def _digest(task: Task) -> int:
    """The same for prompts that differ only in letter case, white space or system prompt."""
    text = task.prompt
    if not isinstance(text, str):
        text = " ".join(message.content for message in task.messages if message.role != "system")
    letters = text.casefold().encode().translate(None, b" \t\r\n")
    return int.from_bytes(hashlib.blake2b(letters, digest_size=8).digest())
