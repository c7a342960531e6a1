"""Send the training loop's results to the run directory, the terminal and any other loggers."""

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rich.progress import Progress

from strop.algorithms.objective import StepPlan
from strop.core.records import trace_line
from strop.core.task import label_of
from strop.core.trace import Group, Trace
from strop.run.directory import RunDirectory
from strop.run.display import step_lines
from strop.run.loggers.process import open_loggers, sample_rows
from strop.run.ownership import update_marker
from strop.run.settings import CheckpointSettings, LogSettings
from strop.run.warnings import WarningMonitor

log = logging.getLogger("strop")


@dataclass
class RunLogger:
    """The loop's `Logger`. `save` writes the trainer's state to a folder. `saved_step` is the newest checkpoint's.

    `base` is recorded in each checkpoint, so that the checkpoint can be loaded as a model.
    """

    directory: RunDirectory
    progress: Progress
    save: Callable[[str], Awaitable[None]]
    checkpoints: CheckpointSettings
    settings: LogSettings
    saved_step: int
    steps: int
    base: Mapping[str, Any]

    @contextmanager
    def open(self, config: Mapping[str, Any]) -> Iterator[None]:
        """Log within the block. `config` holds the run's stored settings."""
        earlier, self._monitor = self.directory.metrics(), WarningMonitor()
        for row in earlier:
            self._monitor.add(row)
        self._bar = self.progress.add_task("", total=self.steps, completed=self.saved_step)
        with open_loggers(self.settings, config, self.directory.path, earlier) as self._loggers:
            yield

    def traces(self, step: int, split: str, groups: Sequence[Group], plan: StepPlan | None = None) -> None:
        lines, large_tasks = [], set[str]()
        trained = plan.trained if plan else set()
        for index, group in enumerate(groups):
            advantages = plan.advantages[index] if plan else [None] * len(group.traces)
            for trace, advantage in zip(group.traces, advantages, strict=True):
                place = {"step": step, "split": split, "env": group.env, "group": index}
                outcome = {"advantage": advantage, "trained": trace in trained}
                lines.append(trace_line(trace, large_tasks, self.directory.images.add, **place, **outcome))
        self.directory.add_traces(split, step, lines)
        if rows := list(islice(sample_rows(groups), self.settings.samples)):
            for logger in self._loggers:
                logger.send("samples", step=step, split=split, rows=rows)
        warn_of_failures([trace for group in groups for trace in group.traces])

    def metrics(self, step: int, metrics: Mapping[str, float | None]) -> None:
        self.directory.add_metrics(step, metrics)
        self.progress.update(self._bar, completed=step)
        for line in step_lines(step, self.steps, metrics):
            log.info("%s", line)
        for warning in self._monitor.add(row := self.directory.last_row):
            log.warning("%s %s", warning.message, warning.advice)
        for logger in self._loggers:
            logger.send("metrics", row=row)

    def evaluated(self, step: int) -> bool:
        row = self.directory.last_row
        return row.get("step") == step and "time/eval" in row

    async def checkpoint(self, step: int, source_state: Mapping[str, Any], *, last: bool) -> None:
        settings = self.checkpoints
        due = last or (settings.every and step % settings.every == 0)
        best = self.directory.best_step() if settings.keep_best and (due or self.evaluated(step)) else None
        if step > self.saved_step and (due or step == best):
            self.saved_step = step  # a save that fails is not tried again on the way out
            state = {"rollouts": source_state, "model": self.base}
            with self.directory.checkpoints.saving(step, state, settings.keep, best) as folder:
                await self.save(str(folder))
            update_marker(self.directory.path, checkpointed=True)
            log.info("Saved a checkpoint at step %d.", step)


def warn_of_failures(traces: Sequence[Trace]) -> None:
    """One line for each kind of failure, with an example."""
    failed = defaultdict(list)
    for trace in traces:
        if trace.error:
            failed[trace.error.kind].append(f"{label_of(trace.task)}: {trace.error.message}")
    for examples in failed.values():
        log.warning("%d of %d rollouts failed and are left out, as on %s", len(examples), len(traces), examples[0])
