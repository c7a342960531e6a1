"""Find an environment by name, validate its options, load it, and describe it for `strop envs`."""

import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, create_model

from strop.core.errors import StropError, UsageError, describe, nearest
from strop.core.functions import find_function
from strop.core.settings import Settings, validate
from strop.core.task import jsonable
from strop.envs.env import Env

Loader = Callable[..., Env]

ENTRY_POINTS = "strop.envs"
BUILT_IN = {
    "json-extract": "strop.envs.json_extract:load",
    "reverse-text": "strop.envs.reverse_text:load",
    "unscramble": "strop.envs.unscramble:load",
    "ascii-tree": "strop.envs.ascii_tree:load",
    "pydantic-adherence": "strop.envs.pydantic_adherence:load",
    "count-shapes": "strop.envs.count_shapes:load",
    "dataset": "strop.envs.dataset:load",
    "math": "strop.envs.math_problems:load",
    "wordle": "strop.envs.wordle:load",
    "alphabet-sort": "strop.envs.alphabet_sort:load",
    "calculator": "strop.envs.calculator:load",
    "code": "strop.envs.code.env:load",
    "harbor": "strop.envs.harbor.env:load",
    "textarena": "strop.envs.textarena_games:load",
    "reasoning-gym": "strop.envs.reasoning_gym_tasks:load",
    "openenv": "strop.envs.openenv:load",
    "verifiers": "strop.envs.verifiers.env:load",
}
# Published math sets, as name: (summary, defaults for `math`). The large ones skip invalid rows, which users can't fix.
MATH_SETS: dict[str, tuple[str, dict[str, Any]]] = {
    "gsm8k": (
        "Grade-school word problems, evaluated on the test split.",
        {"path": "openai/gsm8k", "config": "main", "eval_split": "test"},
    ),
    "hendrycks-math": (
        "Competition problems from the MATH training set.",
        {"path": "PrimeIntellect/Hendrycks-Math", "skip_invalid": True},
    ),
    "deepscaler-math": (
        "The competition problems that trained DeepScaleR.",
        {"path": "agentica-org/DeepScaleR-Preview-Dataset", "skip_invalid": True},
    ),
    "acereason-math": (
        "The problems that trained AceReason-Nemotron.",
        {"path": "nvidia/AceReason-Math", "skip_invalid": True},
    ),
    "skywork-math": (
        "The math problems of Skywork-OR1, with solve rates to filter by.",
        {"path": "PrimeIntellect/Skywork-OR1-RL-Data-v1-math-prime-rl-format", "skip_invalid": True},
    ),
    "intellect-math": (
        "The math problems of INTELLECT-2, with solve rates to filter by.",
        {"path": "PrimeIntellect/INTELLECT-2-only-math", "skip_invalid": True},
    ),
    "math500": (
        "The MATH-500 benchmark, for evaluation.",
        {"path": "HuggingFaceH4/MATH-500", "split": "test", "eval_count": "all"},
    ),
    "aime2024": (
        "The AIME 2024 benchmark, for evaluation.",
        {"path": "HuggingFaceH4/aime_2024", "split": "train", "eval_count": "all"},
    ),
    "aime2025": (
        "The AIME 2025 benchmark, for evaluation.",
        {"path": "opencompass/AIME2025", "config": ["AIME2025-I", "AIME2025-II"], "split": "test", "eval_count": "all"},
    ),
}


class EnvSettings(Settings):
    """One `[[env]]` table. Any other key is passed to the environment as an option."""

    model_config = ConfigDict(extra="allow")

    name: str
    """A built-in environment, an entry point in the group `strop.envs`, or `my_env.py:load`."""
    weight: float = Field(1.0, ge=0)
    """The environment's share of the training groups. With 0 it is only evaluated."""
    label: str | None = None
    """The environment's label in metrics and traces. By default its name."""

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def load_env(name: str, options: Mapping[str, Any]) -> Env:
    """Call the environment's loader with `options`, which are first checked against its signature."""
    with loading(name):
        loader = find_loader(name)
        env = loader(**_checked_options(name, loader, options))
    if not isinstance(env, Env):
        raise UsageError(f'The environment "{name}" returned {env!r:.80}. It must return a strop.Env.')
    return env


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn an exception from an environment's own code into a `UsageError` that names the environment."""
    try:
        yield
    except (StropError, KeyboardInterrupt):
        raise
    except BaseException as error:
        raise UsageError(f'Loading the environment "{name}" raised {describe(error)}.') from error


def env_names() -> list[str]:
    """The built-in environments, then those that installed packages add."""
    return list(dict.fromkeys([*BUILT_IN, *MATH_SETS, *sorted(entry_points(group=ENTRY_POINTS).names)]))


def default_label(name: str) -> str:
    """The label in metrics for an environment with no name: `my_env` for `dir/my_env.py:load`."""
    return Path(name.rpartition(":")[0] or name).name.removesuffix(".py")


def find_loader(name: str) -> Loader:
    if name in MATH_SETS:
        return math_set_loader(name)
    target = BUILT_IN.get(name, name)
    if target.endswith(".py"):
        target += ":load"
    if ":" not in target:
        installed = entry_points(group=ENTRY_POINTS)
        if name not in installed.names:
            raise UsageError(
                f'There is no environment "{name}". {nearest(name, env_names())} '
                'Your own is named like "my_env.py:load".'
            )
        return installed[name].load()
    return find_function(target, "environment")


def _checked_options(name: str, loader: Loader, options: Mapping[str, Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(loader, eval_str=True).parameters.values()
    except NameError:  # an annotation names something that is imported for type checkers only
        parameters = inspect.signature(loader).parameters.values()
    fields: dict[str, Any] = {
        parameter.name: (
            Any
            if parameter.annotation is parameter.empty or isinstance(parameter.annotation, str)
            else parameter.annotation,
            ... if parameter.default is parameter.empty else parameter.default,
        )
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    config = ConfigDict(
        extra="allow" if open_ended else "forbid", arbitrary_types_allowed=True, protected_namespaces=()
    )
    checked = validate(create_model("Options", __config__=config, **fields), options, f'Environment "{name}": ')
    return {key: value for key, value in checked if key in options}


def math_set_loader(name: str) -> Callable[..., Env]:
    from strop.envs.math_problems import load  # other environments need not import the grader

    summary, defaults = MATH_SETS[name]
    loader = partial(load, **defaults)
    loader.__doc__ = summary + "\n" + (load.__doc__ or "").partition("\n")[2]
    return loader


@dataclass(frozen=True)
class OptionHelp:
    name: str
    default: str
    meaning: str


@dataclass(frozen=True)
class EnvHelp:
    summary: str
    options: list[OptionHelp]


def env_help(name: str) -> EnvHelp:
    """Read an environment's summary and options from its loader's signature and docstring, without loading data."""
    with loading(name):
        loader = find_loader(name)
        parameters = inspect.signature(loader).parameters.values()
    doc = inspect.getdoc(loader) or ""
    options = [
        OptionHelp(parameter.name, _default(parameter), _meaning(parameter.name, doc))
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]
    return EnvHelp(" ".join(doc.partition("\n\n")[0].split()), options)


def _default(parameter: inspect.Parameter) -> str:
    if parameter.default is parameter.empty:
        return "required"
    return "unset" if parameter.default is None else json.dumps(parameter.default, default=jsonable, ensure_ascii=False)


def _meaning(name: str, doc: str) -> str:
    # An entry is an indented `name: meaning` line, and any following lines that are indented further.
    entry = re.search(rf"^( +){name}(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", doc, re.MULTILINE)
    return " ".join(entry[2].split()) if entry else ""
