"""A folder in shared memory, for weights on their way from trainer to sampler."""

import os
import secrets
import shutil
import tempfile
from pathlib import Path

import psutil

SHARED_MEMORY = Path("/dev/shm")
AMPLE_BYTES = 64 * 2**30


def scratch_path() -> Path:
    """One that does not exist yet. It is in the temporary folder if shared memory is small, as Docker makes it."""
    wanted = min(psutil.virtual_memory().total // 4, AMPLE_BYTES)
    roomy = os.access(SHARED_MEMORY, os.W_OK) and shutil.disk_usage(SHARED_MEMORY).free >= wanted
    return (SHARED_MEMORY if roomy else Path(tempfile.gettempdir())) / f"strop-weights-{secrets.token_hex(8)}"
