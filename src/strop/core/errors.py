"""Typed errors, and the wording that their messages share."""

import difflib
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import ClassVar


class StropError(Exception):
    """Any error that strop raises on purpose. Its message stands without a traceback."""


class UsageError(StropError):
    """A mistake in settings, data or environment code. The command line exits 2."""


class NoGrammars(UsageError):
    """The sampler cannot constrain a reply with a grammar."""


class InvalidImage(UsageError):
    """An image is missing, damaged or too large."""


class RunError(StropError):
    """The run cannot go on. The command line exits 1."""


class FolderError(RunError):
    """A folder could not be read or written. The trainer can go on after this."""


class JobFailed(StropError):
    """A job in the reward pool gave no result. The message is meant to follow the job's name."""


class RolloutError(StropError):
    """One rollout failed. It is counted and shown, and left out of the baseline and the loss."""

    kind: ClassVar[str] = "env"


class RewardError(RolloutError):
    """A reward raised, overran, or returned something other than a finite number."""

    kind = "reward"


class RolloutTimeout(RolloutError):
    """A rollout passed its deadline."""

    kind = "timeout"


class PromptTooLong(RolloutError):
    """A prompt leaves no room for a reply."""

    kind = "prompt_too_long"


def error_to_json(error: BaseException) -> dict[str, str]:
    """An error for another process. One that strop did not raise on purpose becomes a `RunError`."""
    if not isinstance(error, StropError):
        error = RunError(describe(error))
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == __name__)
    return {"kind": kind.__name__, "message": str(error)}


def error_from_json(error: Mapping[str, str]) -> StropError:
    kind = globals().get(error["kind"])
    return (kind if isinstance(kind, type) and issubclass(kind, StropError) else RunError)(error["message"])


def nearest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name closest to `name`, or all of them if none is close."""
    choices = sorted(valid)
    if close := difflib.get_close_matches(name, choices, n=1):
        return f'Did you mean "{close[0]}"?'
    return f"Choose from: {', '.join(choices)}." if choices else "None is accepted here."


def describe(error: BaseException) -> str:
    """An exception from a user's code in one line, with the innermost place in that code."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    installed = (str(Path(__file__).parents[1]), str(Path(traceback.__file__).parent), "<frozen")
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(installed) and "site-packages" not in frame.filename
    ]
    return f"{text} ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else text
