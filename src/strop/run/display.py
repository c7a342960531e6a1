"""Progress and log messages, on standard error: a live bar on a terminal, and plain lines elsewhere."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from strop.core.images import without_base64

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_COLUMNS = {
    "reward": "reward {:.3f}",
    "entropy": "entropy {:z.2f}",
    "teacher_kl": "teacher KL {:.3f}",
    "grad_norm": "grad {:.2f}",
    "mismatch_kl": "mismatch {:.0e}",
    "truncated": "truncated {:.0%}",
    "errors": "errors {}",
    "time/step": "{:.1f} s",
}
_SUPERVISED = {"loss": "loss {:.4f}", "margin": "margin {:.3f}", "accuracy": "accuracy {:.0%}"}
_SUPERVISED_COLUMNS = _SUPERVISED | {key: _COLUMNS[key] for key in ("grad_norm", "time/step")}


def printable(text: str) -> str:
    """Escape control characters, so that a model's text cannot send commands to the terminal. Leave out base64."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], without_base64(text))


class _Lines(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        line = printable(record.getMessage())
        text = Text(f"Warning: {line}", "yellow") if record.levelno >= logging.WARNING else Text(line)
        self._console.print(text, soft_wrap=True)


@contextmanager
def showing(unit: str) -> Iterator[Progress]:
    """Show strop's log, above a bar for each task that is added to the `Progress`."""
    console, logger = Console(stderr=True), logging.getLogger("strop")
    columns = SpinnerColumn(), unit, MofNCompleteColumn(), BarColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    progress = Progress(
        *columns,
        console=console,
        refresh_per_second=2,
        speed_estimate_period=600,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    handler, level, propagate = _Lines(console), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    logger.propagate = False
    try:
        with progress:
            yield progress
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def step_lines(step: int, steps: int, metrics: Mapping[str, float | None]) -> Iterator[str]:
    head = f"step {step:>{len(str(steps))}}/{steps}"
    if "reward" in metrics or "loss" in metrics:
        yield "  ".join([head, *_shown(_COLUMNS if "reward" in metrics else _SUPERVISED_COLUMNS, metrics)])
    if scores := validation(metrics):
        yield "  ".join([head, "validation", *_shown(_SUPERVISED, scores)])
    for env, scores in evaluations(metrics).items():
        yield "  ".join([head, f"eval {env}", *(f"{name} {value:.3f}" for name, value in scores.items())])


def _shown(columns: Mapping[str, str], metrics: Mapping[str, float | None]) -> list[str]:
    return [text.format(metrics[key]) for key, text in columns.items() if metrics.get(key) is not None]


def validation(metrics: Mapping[str, float | None]) -> dict[str, float]:
    """What a row of supervised training measured on examples that are not trained on."""
    return {name: value for name in _SUPERVISED if (value := metrics.get(f"eval/{name}")) is not None}


def evaluations(metrics: Mapping[str, float | None]) -> dict[str, dict[str, float]]:
    """For each environment that a row of metrics evaluates, its reward and the parts of that."""
    found: dict[str, dict[str, float]] = {}
    for key, value in metrics.items():
        if value is not None and (match := re.fullmatch(r"eval/(.+?)/reward(?:/(.+))?", key)):
            found.setdefault(match[1], {})[match[2] or "reward"] = value
    return found
