"""Split tasks into training and evaluation sets that share no prompt."""

import hashlib
import logging
import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from strop.core.errors import UsageError
from strop.core.message import as_messages
from strop.core.sampler import derive_seed
from strop.core.settings import at_most
from strop.core.task import Task, label_of
from strop.data.images import image_keys

log = logging.getLogger("strop")

Splits = tuple[list[Task], list[Task]]

GeneratedCount = Annotated[NonNegativeInt, at_most(10**7)]

HELD_OUT_FRACTION = 0.1
MAX_HELD_OUT = 500
GENERATED_EVAL_COUNT = 256


def hold_out(tasks: Sequence[Task], count: int | None = None) -> Splits:
    """Hold out `count` prompts for evaluation: by default a tenth of them, and at most 500.

    The prompts with the lowest hashes are chosen, so the split does not depend on the order of the rows.
    """
    _, digests = _digests(tasks)
    distinct = np.unique(digests)  # sorted
    if count is None:
        count = min(math.ceil(HELD_OUT_FRACTION * len(distinct)), MAX_HELD_OUT, len(distinct) - 1)
    if count > len(distinct):
        raise UsageError(f"eval_count is {count:,}, but there are only {len(distinct):,} different prompts. Lower it.")
    chosen = np.isin(digests, distinct[:count])
    held_out = sorted(np.flatnonzero(chosen).tolist(), key=lambda index: (digests[index], tasks[index].id))
    return list(compress(tasks, ~chosen)), [tasks[index] for index in held_out]


def without_overlap(tasks: Sequence[Task], eval_tasks: list[Task]) -> Splits:
    """Drop each training task whose prompt is also in the evaluation set, and return both sets."""
    count = len(tasks)
    is_similar, is_leaked = (np.isin(each[:count], each[count:]) for each in _digests([*tasks, *eval_tasks]))
    for found, consequence in (
        (is_leaked, "is also an evaluation task, so it is not trained on"),
        (is_similar & ~is_leaked, "differs from an evaluation task only in its system prompt, and is trained on"),
    ):
        if found.any():
            log.warning("%s %s (%d such in all).", label_of(tasks[int(found.argmax())]), consequence, found.sum())
    return list(compress(tasks, ~is_leaked)), eval_tasks


def generate(make: Callable[[random.Random], Task], count: int, eval_count: int | None, seed: int) -> Splits:
    """Generate random tasks that differ in their answers or their images.

    Evaluation tasks come first, so `count` does not affect them.
    """
    eval_count = GENERATED_EVAL_COUNT if eval_count is None else eval_count
    if eval_count > 10**7:
        raise UsageError(f"eval_count is {eval_count:,}, and at most 10,000,000 tasks are generated.")
    rng = random.Random(derive_seed("tasks", seed))
    tasks: dict[str, Task] = {}
    repeats = 0
    while len(tasks) < eval_count + count:
        task = make(rng)
        key = repr((task.answer, image_keys(as_messages(task.prompt))))
        repeats = 0 if tasks.setdefault(key, task) is task else repeats + 1
        if repeats > 100:
            raise UsageError(f"Only {len(tasks):,} different tasks could be made. Lower count or eval_count.")
    made = list(tasks.values())
    return made[eval_count:], made[:eval_count]


def _digests(tasks: Sequence[Task]) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """Hash each prompt in two ways, both ignoring letter case and white space.

    The first hash ignores the system prompt. The second includes it only where two tasks differ in nothing else, so
    that rewording a system prompt shared by all tasks does not change the split.
    """
    questions = np.fromiter((_digest(_text(task, system=False)) for task in tasks), np.uint64)
    distinct, counts = np.unique(questions, return_counts=True)
    repeated: dict[int, list[int]] = defaultdict(list)
    for index in np.flatnonzero(np.isin(questions, distinct[counts > 1])).tolist():
        repeated[questions[index]].append(index)
    digests = questions.copy()
    for indices in repeated.values():
        system_prompts = [_text(tasks[index], system=True) for index in indices]
        if len({_digest(text) for text in system_prompts if text}) > 1:
            digests[indices] = [_digest(text + _text(tasks[indices[0]], system=False)) for text in system_prompts]
    return questions, digests


def _text(task: Task, *, system: bool) -> str:
    """The task's system prompt if `system` is set, and otherwise the rest of its prompt. Digests stand for images."""
    if isinstance(task.prompt, str):
        return "" if system else task.prompt
    messages = [message for message in as_messages(task.prompt) if (message.role == "system") == system]
    return " ".join([*(message.content for message in messages), *image_keys(messages)])


def _digest(text: str) -> int:
    letters = text.casefold().encode().translate(None, b" \t\r\n")
    return int.from_bytes(hashlib.blake2b(letters, digest_size=8).digest())
