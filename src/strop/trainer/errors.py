"""Failures to read or write a folder, which leave the trainer able to go on."""

from collections.abc import Iterator
from contextlib import contextmanager

from safetensors import SafetensorError

from strop.core.errors import RunError


class FolderError(RunError):
    """A folder could not be read or written."""


@contextmanager
def writing(folder: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise FolderError(f"{folder} could not be written: {_cause(error)}. Fix that and run again.") from error
    except RunError as error:  # an object store's, which has its own words
        raise FolderError(str(error)) from error


@contextmanager
def reading(checkpoint: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError) as error:
        raise FolderError(f"The checkpoint {checkpoint} cannot be read: {_cause(error)}.") from error
    except RunError as error:
        raise FolderError(str(error)) from error


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).rpartition("I/O error: ")[2]
