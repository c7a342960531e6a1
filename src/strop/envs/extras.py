"""Libraries that only some environments need."""

from importlib import import_module
from types import ModuleType

from strop.core.errors import UsageError


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(f'This environment needs {extra}. Install it: pip install "strop[{extra}]"') from error
