"""`Config`, which holds every settings table, and how it is read from a file, a mapping and overrides."""

import inspect
import io
import os
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from strop.algorithms.settings import SUPERVISED_LOSSES, ObjectiveSettings, without_preset
from strop.core.errors import UsageError
from strop.core.paths import user_path
from strop.core.settings import Settings, takes_only_text, validate
from strop.data.encoding import as_text
from strop.data.settings import DataSettings
from strop.envs.env import Env
from strop.envs.registry import EnvSettings, default_label, load_env
from strop.inference.settings import InferenceSettings
from strop.launch.settings import LaunchSettings
from strop.model.settings import LoraSettings
from strop.orchestrator.settings import EvalSettings, RolloutSettings
from strop.rewards.signatures import MAX_STEPS
from strop.run.settings import CheckpointSettings, LogSettings
from strop.sandbox.rootfs import hide
from strop.server.settings import ServerSettings
from strop.tinker.settings import TinkerSettings
from strop.trainer.settings import OptimizerSettings, TrainerSettings


class Config(Settings):
    """One configuration serves every command, and each reads the tables that concern it."""

    model: str = Field("HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1)
    """A folder or a hub id, which may end in `@revision`. It holds a model or a PEFT adapter, or is one of a run's
    `checkpoints/step-N`."""
    output_dir: str | None = Field(None, min_length=1)
    """By default under `runs/`, named for the environments. Running again resumes."""
    steps: PositiveInt = 100
    """The step at which training ends. Raise it to continue a finished run."""
    seed: int = 0
    """Seeds the order of the tasks, and sampling."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """By default a GPU, if there is one."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute dtype: by default bfloat16 where the hardware supports it. Master weights stay in float32."""
    processor_kwargs: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    """Options for a vision model's image processor, such as `do_image_splitting = false`."""
    env: list[EnvSettings] = []  # noqa: RUF012 (pydantic copies it)
    data: DataSettings = DataSettings()
    rollout: RolloutSettings = RolloutSettings()
    objective: ObjectiveSettings = Field(default_factory=ObjectiveSettings)
    optimizer: OptimizerSettings = OptimizerSettings()
    lora: LoraSettings = LoraSettings()
    trainer: TrainerSettings = TrainerSettings()
    inference: InferenceSettings = InferenceSettings()
    server: ServerSettings = ServerSettings()
    tinker: TinkerSettings = TinkerSettings()
    launch: LaunchSettings = LaunchSettings()
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()

    @model_validator(mode="after")
    def _can_quantize(self) -> Self:
        if self.lora.quantize and self.trainer.processes > 1:
            raise ValueError("lora.quantize cannot be sharded. Remove it, or set trainer.processes = 1")
        if self.lora.quantize and self.inference.backend == "vllm":
            raise ValueError("lora.quantize needs strop's own engine, because vLLM would sample from other weights")
        return self


def check_trainable(config: Config) -> None:
    """Refuse settings that are fine for sampling, and under which training would be wrong or learn nothing."""
    rollout = config.rollout
    if key := rollout.truncation:
        if config.inference.backend == "vllm" or config.objective.teacher_is_remote:
            obstacle = "a remote teacher" if config.objective.teacher_is_remote else "vLLM"
            raise UsageError(
                f"rollout.{key} cannot be used in training with {obstacle}, which knows nothing of the tokens that "
                "each draw was limited to. Remove it, and lower rollout.temperature instead."
            )
        if rollout.top_k == 1 or rollout.min_p == 1:
            raise UsageError("rollout.top_k = 1 and rollout.min_p = 1 are greedy: identical replies give no gradient.")
    if rollout.temperature < 0.01:
        raise UsageError("rollout.temperature must be at least 0.01 in training: identical replies give no gradient.")
    objective = config.objective
    if objective.loss in SUPERVISED_LOSSES:
        raise UsageError(f'objective.loss = "{objective.loss}" learns from given replies. Use `strop sft`.')
    if objective.minibatches > rollout.groups_per_step:
        raise UsageError("objective.minibatches cannot exceed rollout.groups_per_step: each takes whole groups.")
    if objective.teacher_is_remote and rollout.temperature != 1:
        raise UsageError("A remote teacher scores tokens at a temperature of 1, so rollout.temperature must be 1.")
    if objective.advantage == "teacher" and (rollout.refill_groups or rollout.curriculum):
        raise UsageError("rollout.refill_groups and rollout.curriculum need rewards, and distillation has none.")
    if rollout.group_size < 2 and objective.compares_rollouts:
        raise UsageError(
            "rollout.group_size must be at least 2 in training: the baseline is the mean reward of the group."
        )
    if config.env and not any(env.weight for env in config.env):
        raise UsageError("Every environment has weight = 0, so there is nothing to train on.")


def check_stopping(config: Config, on_step: object) -> None:
    """Refuse ways of stopping early, or of keeping the best step, that would never take effect."""
    if not config.eval.every and (config.eval.patience or config.checkpoint.keep_best):
        raise UsageError("eval.patience and checkpoint.keep_best need evaluations, and eval.every = 0 turns those off.")
    if on_step is not None and (not callable(on_step) or inspect.iscoroutinefunction(on_step)):
        raise UsageError(f"on_step is {on_step!r:.80}. Give a plain function that takes a step's metrics.")
    if on_step is not None and config.launch.mode == "slurm":
        raise UsageError("on_step cannot be sent to a Slurm job. Use eval.patience, or call strop inside your own job.")


Source = str | os.PathLike[str] | Mapping[str, Any]

OnStep = Callable[[dict[str, Any]], object]
"""Called with each step's row of metrics. It stops the run by returning True or raising `StopIteration`."""

_TOML_HINTS = {
    "```": "Remove the Markdown code fence.",
    "\N{NO-BREAK SPACE}": "It has a no-break space, which TOML does not take for a space.",
    "\N{LEFT DOUBLE QUOTATION MARK}": "It has curly quotes, and TOML needs straight ones.",
}


def from_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """The settings that `[CONFIG.toml] [key=value ...]` gives."""
    values: dict[str, Any] = {}
    if arguments and ("=" not in arguments[0] or (arguments[0].endswith(".toml") and os.path.isfile(arguments[0]))):  # noqa: PTH113 (it takes a name of any length)
        values, arguments = read_file(Path(arguments[0])), arguments[1:]
    if isinstance(values.get("objective"), dict) and any(each.startswith("objective.preset=") for each in arguments):
        values["objective"] = without_preset(values["objective"])
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not all(key.split(".")):
            raise UsageError(f'"{argument}" is not key=value. One configuration file may come first, then overrides.')
        _assign(values, key, text if takes_only_text(Config, key) and not text.startswith(('"', "'")) else _value(text))
    return values


def read_file(path: Path) -> dict[str, Any]:
    try:
        with user_path(path).open("rb") as file:
            text = as_text(io.BytesIO(file.read()), str(path)).read()
        return tomllib.loads(text)
    except OSError as error:
        raise UsageError(f"The configuration file {path} cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hints = [hint for mark, hint in _TOML_HINTS.items() if mark in text]
        raise UsageError(" ".join([f"{path} is not valid TOML: {error}.", *hints])) from error


def resolve(source: Source) -> tuple[Config, dict[int, Any]]:
    """The checked settings, and any `Env` objects that stood among the environments, by their index."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise UsageError(f"The configuration is a dict or the path of a TOML file, not {source!r:.80}.")
    values = _plain(source) if isinstance(source, Mapping) else read_file(Path(source))
    entries = values.get("env", [])
    tables, objects = [], {}
    for index, entry in enumerate(entries if isinstance(entries, list) else [entries]):
        table = entry if isinstance(entry, dict) else {"name": entry}
        if hasattr(table.get("name"), "eval_tasks"):
            objects[index] = table["name"]
            table = {**table, "name": f"python:{objects[index].name or 'env'}"}
        tables.append(table)
    return validate(Config, {**values, "env": tables}), objects


def _value(text: str) -> Any:
    try:
        parsed = tomllib.loads(f"value = {text}")
    except (tomllib.TOMLDecodeError, RecursionError):
        return text
    commented = "#" in text and not isinstance(parsed["value"], str | list | dict)
    return text if commented or len(parsed) > 1 else parsed["value"]


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    parts = key.split(".")
    if parts[0] == "env" and parts[2:3] == ["rewards"] and parts[3:]:  # a name like my_file.py:fn has a dot
        parts[3:] = [".".join(parts[3:]).strip("\"'")]
    if parts[0] == "env" and isinstance(values.get("env"), dict):  # `[env]` is taken for `[[env]]`
        values["env"] = [values["env"]]
    if parts[0] == "env" and len(parts) > 1 and not parts[1].isdecimal():
        raise UsageError(f'"{key}" needs the number of the environment, as in env.0.{".".join(parts[1:])}.')
    holder: Any = values
    for depth, part in enumerate(parts):
        above, last = ".".join(parts[:depth]), depth == len(parts) - 1
        empty: Any = [] if not last and parts[depth + 1].isdecimal() else {}
        place: str | int = part
        if isinstance(holder, list) and part.isdecimal():
            if (place := int(part)) > len(holder):
                raise UsageError(f'"{key}" skips an entry: the next one is {above}.{len(holder)}.')
            holder.extend([empty] * (place == len(holder)))
        elif isinstance(holder, dict):
            holder.setdefault(part, empty)
        else:
            raise UsageError(f'"{key}" cannot be set, because "{above}" is not a table.')
        if last:
            holder[place] = value
        holder = holder[place]


def _plain(value: Any) -> Any:
    """A copy in the types that a TOML file would give."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def load_envs(config: Config, objects: Mapping[int, Env]) -> dict[str, Env]:
    """The environments by their labels, in the order of `config.env`."""
    if not config.env:
        raise UsageError("No environment is set. Add an [[env]] table, or env.0.name=json-extract to the command.")
    hide(config.output_dir or "runs")
    MAX_STEPS.set(config.steps)
    envs: dict[str, Env] = {}
    for index, settings in enumerate(config.env):
        if index in objects:
            if settings.options:
                raise UsageError(
                    f'"env.{index}.{min(settings.options)}" cannot be given to an Env that is already made.'
                )
            env, fallback = objects[index], "env"
        elif settings.name.startswith("python:"):
            raise UsageError(f"env.{index} was an Env object, which a file cannot hold. Pass it again from Python.")
        else:
            env, fallback = load_env(settings.name, settings.options), default_label(settings.name)
        label = settings.label or env.name or fallback
        envs[f"{label}-{index}" if label in envs else label] = env
    return envs
