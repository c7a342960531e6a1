"""Compare two sets of evaluations, task by task: the mean difference in reward, and a confidence interval for it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strop.core.errors import UsageError
from strop.core.message import as_messages, image_parts
from strop.core.records import MALFORMED, checked_trace, with_full_tasks
from strop.core.task import Task, to_json

EQUAL = 1e-9  # means of the same rewards can differ by rounding


@dataclass
class TaskResult:
    """One model's scored rollouts of one task. `names` are those of its reward functions, and `images` its prompt's."""

    question: str
    answer: str
    images: str = ""
    rewards: list[float] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    replies: list[str] = field(default_factory=list)


Evaluated = Mapping[str, Mapping[str, TaskResult]]
"""One model's results, by environment and then by task id."""


@dataclass(frozen=True)
class Change:
    """One task's mean reward on each side, with a reply from each. `task` holds its id on each side."""

    task: tuple[str, str]
    question: str
    a: float
    b: float
    reply_a: str
    reply_b: str


@dataclass(frozen=True)
class Comparison:
    """One environment. `difference` is B − A. `gained` and `lost` start with the largest changes."""

    a: float
    b: float
    difference: float
    interval: tuple[float, float] | None
    tasks: int
    seeds: tuple[int, int]
    gained: list[Change]
    lost: list[Change]
    unchanged: list[Change]
    notes: list[str]

    @property
    def summary(self) -> str:
        interval = "95% interval {:+.3f} to {:+.3f}".format(*self.interval) if self.interval else "no interval"
        return f"{self.difference:+.3f} ({interval}, over {self.tasks:,} task{'s' * (self.tasks > 1)})"


def evaluation_file(names: Iterable[str]) -> str | None:
    """Of a directory's trace files, that of `strop eval`, or else that of a training run's last evaluation."""
    steps = {int(match[1] or 0): name for name in names if (match := re.search(r"\beval(?:-(\d+))?\.jsonl$", name))}
    return steps[max(steps)] if steps else None


def evaluated(records: Iterable[Any], source: str) -> Evaluated:
    """Collect the parsed lines of one trace file. Rollouts that failed are left out."""
    found: dict[str, dict[str, TaskResult]] = defaultdict(dict)
    for number, record in enumerate(with_full_tasks(records), 1):
        try:
            trace, tasks = checked_trace(record), found[str(record["env"])]
            task = tasks.setdefault(str(record["task_id"]), _result_for(trace.task))
            if trace.reward is not None:
                if not math.isfinite(trace.reward):
                    raise ValueError
                task.rewards.append(trace.reward)
                task.replies.append(trace.reply)
                task.names.update(trace.rewards)
        except MALFORMED:
            raise UsageError(f"{source}, line {number} is not a trace that strop saved.") from None
    return found


def compare(a: Sequence[Evaluated], b: Sequence[Evaluated]) -> dict[str, Comparison]:
    """Each side has one model for each seed. An environment is compared on the tasks that all of them have scored."""
    found = {env: _compare(a, b, env) for env in a[0] if all(env in model for model in (*a, *b))}
    return {env: comparison for env, comparison in found.items() if comparison}


def paired_interval(a: NDArray[np.float64], b: NDArray[np.float64]) -> tuple[float, float] | None:
    """A 95% interval for the mean of B − A. Each side has a row for each seed, and a column for each task.

    Tasks and seeds are both samples. The variance is that of the tasks' differences, plus what each side's seeds differ
    by beyond their sampling noise. Its degrees of freedom are Satterthwaite's. With one seed a side, it is a paired t.
    """
    differences, tasks = b.mean(0) - a.mean(0), a.shape[1]
    if tasks < 2:
        return None
    of_tasks, of_seeds, uncertainty = differences.var(ddof=1) / tasks, 0.0, 0.0
    for side in (side for side in (a, b) if len(side) > 1):
        seeds, residuals = len(side), side - side.mean(0) - side.mean(1, keepdims=True) + side.mean()
        noise = (residuals**2).sum() / ((seeds - 1) * (tasks - 1)) / tasks  # already counted in `of_tasks`
        excess = (side.mean(1).var(ddof=1) - noise) / seeds
        of_seeds, uncertainty = of_seeds + excess, uncertainty + max(excess, 0) ** 2 / (seeds - 1)
    variance, uncertainty = of_tasks + max(of_seeds, 0), uncertainty + of_tasks**2 / (tasks - 1)
    radius = t_quantile(max(variance**2 / uncertainty, 1)) * math.sqrt(variance) if uncertainty else 0.0
    return float(differences.mean() - radius), float(differences.mean() + radius)


def t_quantile(degrees: float) -> float:
    """The 97.5% quantile of Student's t, by Fisher's expansion: within 1% from two degrees of freedom on."""
    if degrees < 2:  # interpolate between the exact values at 1 and 2
        return math.tan(0.475 * math.pi) ** (2 / degrees - 1) * 4.3027 ** (2 - 2 / degrees)
    return 1.959964 + 2.3723 / degrees + 2.8225 / degrees**2 + 2.5558 / degrees**3 + 1.5895 / degrees**4


def _compare(a: Sequence[Evaluated], b: Sequence[Evaluated], env: str) -> Comparison | None:
    models, notes = [model[env] for model in (*a, *b)], list[str]()
    ids = [{key: key for key, task in model.items() if task.rewards} for model in models]
    if not _shared(ids):  # a task's id covers its whole prompt, which may be what is being compared
        ids = [_by_question(model) for model in models]
        notes.append("No task is exactly the same on both sides, so they are paired by their question and answer.")
    if not (keys := _shared(ids)):
        return None
    results = [[model[own[key]] for key in keys] for model, own in zip(models, ids, strict=True)]
    means = np.array([[fmean(task.rewards) for task in row] for row in results])
    first, second = means[: len(a)], means[len(a) :]
    changes = [
        Change((ids[0][key], ids[len(a)][key]), old.question, x, y, _reply(old, x > y), _reply(new, y > x))
        for key, old, new, x, y in zip(
            keys, results[0], results[len(a)], first.mean(0).tolist(), second.mean(0).tolist(), strict=True
        )
    ]
    changes.sort(key=lambda change: -abs(change.b - change.a))
    return Comparison(
        a=float(first.mean()),
        b=float(second.mean()),
        difference=fmean(change.b - change.a for change in changes),
        interval=paired_interval(first, second),
        tasks=len(keys),
        seeds=(len(a), len(b)),
        gained=[change for change in changes if change.b - change.a > EQUAL],
        lost=[change for change in changes if change.a - change.b > EQUAL],
        unchanged=[change for change in changes if abs(change.a - change.b) <= EQUAL],
        notes=[*notes, *_notes(models, len(keys))],
    )


def _shared(ids: Sequence[Mapping[str, str]]) -> list[str]:
    return [key for key in ids[0] if all(key in own for own in ids)]


def _by_question(model: Mapping[str, TaskResult]) -> dict[str, str]:
    return {
        task.question + task.answer + task.images: key
        for key, task in model.items()
        if task.rewards and (task.question or task.images)
    }


def _notes(models: Sequence[Mapping[str, TaskResult]], paired: int) -> Iterator[str]:
    if left_out := max(map(len, models)) - paired:
        yield f"{left_out:,} more tasks are left out, because one side lacks them or all their rollouts failed."
    names = [{name for task in model.values() for name in task.names} for model in models]
    if differing := set.union(*names) - set.intersection(*names):
        yield f"Only one side has the reward {', '.join(sorted(differing))}, so the scores may not be comparable."


def _reply(task: TaskResult, best: bool) -> str:
    return task.replies[task.rewards.index((max if best else min)(task.rewards))]


def _result_for(task: Task) -> TaskResult:
    messages = as_messages(task.prompt)
    question = next((message.content for message in reversed(messages) if message.role == "user"), "")
    return TaskResult(question, to_json(task.answer), "".join(map(to_json, image_parts(messages))))
