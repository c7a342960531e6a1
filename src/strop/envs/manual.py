"""What an environment says about itself, from its loader's signature and docstring."""

import inspect
import json
import re
from dataclasses import dataclass

from strop.core.task import jsonable
from strop.envs.registry import find_loader, loading


@dataclass(frozen=True)
class Option:
    name: str
    default: str
    meaning: str


@dataclass(frozen=True)
class Manual:
    summary: str
    options: list[Option]


def manual(name: str) -> Manual:
    """The docstring's first paragraph, and each parameter with its indented `name: meaning` entry. Loads no data."""
    with loading(name):
        loader = find_loader(name)
        parameters = inspect.signature(loader).parameters.values()
    doc = inspect.getdoc(loader) or ""
    options = [
        Option(parameter.name, _default(parameter), _meaning(parameter.name, doc))
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]
    return Manual(" ".join(doc.partition("\n\n")[0].split()), options)


def _default(parameter: inspect.Parameter) -> str:
    if parameter.default is parameter.empty:
        return "required"
    return "unset" if parameter.default is None else json.dumps(parameter.default, default=jsonable, ensure_ascii=False)


def _meaning(name: str, doc: str) -> str:
    # An entry goes on over the lines that are indented further than its first.
    entry = re.search(rf"^( +){name}(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", doc, re.MULTILINE)
    return " ".join(entry[2].split()) if entry else ""
