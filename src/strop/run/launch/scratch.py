"""A folder in shared memory, for weights on their way from trainer to sampler."""

import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

SHARED_MEMORY = Path("/dev/shm")
PREFIX = "strop-weights-"
AMPLE_BYTES = 64 * 2**30


def scratch_path() -> Path:
    """One that does not exist yet. It is in the temporary folder if shared memory is small, as Docker makes it."""
    wanted = min(psutil.virtual_memory().total // 4, AMPLE_BYTES)
    roomy = os.access(SHARED_MEMORY, os.W_OK) and shutil.disk_usage(SHARED_MEMORY).free >= wanted
    return (SHARED_MEMORY if roomy else Path(tempfile.gettempdir())) / f"{PREFIX}{secrets.token_hex(8)}"


@contextmanager
def holding(scratch: Path) -> Iterator[None]:
    """Make the folder and lock it. One with weights and no lock is of a run whose every process was killed at once."""
    for other in scratch.parent.glob(PREFIX + "[0-9a-f]" * 16):
        with suppress(OSError):
            if any(other.iterdir()):  # an empty one may be about to be locked
                with _locked(other):
                    shutil.rmtree(other)
    scratch.mkdir(mode=0o700)
    with _locked(scratch):
        yield


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
