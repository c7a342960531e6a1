"""Real verifiers, in a virtual environment that is made on first use and kept in the user's cache folder."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from tests.envs.verifiers.versions import VERSION


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(900))  # whichever test comes first also installs verifiers


@pytest.fixture(scope="session")
def python():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "strop"
    cache.mkdir(parents=True, exist_ok=True)
    folder = cache / f"verifiers-{VERSION}-{sys.implementation.cache_tag}"
    pins = Path(__file__).with_name(f"constraints-{VERSION}.txt")
    wanted, marker = pins.read_text() if pins.exists() else VERSION, folder / "installed.txt"
    interpreter = folder / "bin" / "python"
    with FileLock(f"{folder}.lock"):
        if not (interpreter.exists() and marker.exists() and marker.read_text() == wanted):
            subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
            install = [interpreter, "-m", "pip", "install", "--quiet", f"verifiers=={VERSION}"]
            subprocess.run([*install, *(["--constraint", pins] if pins.exists() else [])], check=True)
            marker.write_text(wanted)
    return str(interpreter)
