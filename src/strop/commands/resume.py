"""Decide whether a training run may go on in its directory, and say what has changed since it last ran."""

import logging
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from strop.commands.config import Config, read_file, resolve
from strop.core.errors import UsageError
from strop.core.paths import user_path
from strop.core.settings import differences, stored, to_toml
from strop.model.hub import model_identity, split_revision
from strop.run.checkpoints import Checkpoint
from strop.run.directory import RunDirectory
from strop.run.inputs import changed_inputs, digest
from strop.run.ownership import read_marker, update_marker
from strop.storage.files import write_text
from strop.storage.paths import Location

log = logging.getLogger("strop")

# A run may resume with other values of these. The rest decide what is learnt.
CHANGEABLE = (
    *("output_dir", "steps", "device", "dtype", "rollout.timeout_seconds"),
    *("eval.", "checkpoint.", "trainer.", "inference.", "launch.", "server.", "tinker.", "log."),
)
START_ANEW = "set another output_dir to start a new run"


def prepare_run(
    directory: RunDirectory,
    config: Config,
    checkpoint: Checkpoint | None,
    changeable: tuple[str, ...],
    inputs: Mapping[str, str],
) -> Config:
    """Check the directory, record the settings and the digests in `inputs`, and return the settings to train with.

    Settings that start with one of `changeable` may differ from those of the last run.
    """
    path, marker = directory.path, read_marker(directory.path)
    _check_results(directory, config, checkpoint)
    config = _with_earlier_defaults(config, path)
    changes = changed_settings(path, config)
    if checkpoint or any(row.get("reward") is not None for row in directory.metrics()):
        _check_settings(path, config, changes or {}, changeable)
    for line in (changes or {}).values():
        log.info("Changed since the last run: %s", line)
    pinned = _at_recorded_revision(config, path) if checkpoint else config
    identity = model_identity(pinned.model)
    inputs = {**inputs, **_other_digests(config), "the weights of the starting model": identity["digest"]}
    finished = checkpoint is not None and checkpoint.step == config.steps
    changed = changed_inputs(marker.get("inputs", {}), inputs) if checkpoint else ""
    if checkpoint and marker.get("model", identity)["digest"] != identity["digest"]:
        _check_base_unused(path, config)
    if finished and directory.model_step() == config.steps:
        log.info("There is nothing left to train. Raise steps to go on.")
    else:
        directory.model_files.ours()  # a file that is in the way should show before the training
    if changed and finished:
        log.warning(
            "The results in %s are old, because these have changed since: %s. To train on them, %s.",
            path,
            changed,
            START_ANEW,
        )
    elif checkpoint and changed:
        log.warning(
            "These have changed since step %d: %s. The run goes on, but earlier scores no longer compare.",
            checkpoint.step,
            changed,
        )
        update_marker(path, changed_after=checkpoint.step)
    if not finished:
        update_marker(path, inputs=inputs, model=identity)
    if changes != {}:
        write_text(path / "config.toml", to_toml(config))
    return pinned


def as_recorded(config: Config, path: Location) -> Config:
    """The settings that `prepare_run` will return, for the roles that start before it is called."""
    return _at_recorded_revision(_with_earlier_defaults(config, path), path)


def recorded_settings(path: Location) -> Config:
    """The settings in `config.toml`. One that a later release added gets the value that keeps the run as it was."""
    settings = _settings_in(path / "config.toml")
    if isinstance(lora := settings.get("lora"), dict) and lora.get("rank"):
        lora.setdefault("experts", False)
    return resolve(settings)[0]


def _with_earlier_defaults(config: Config, path: Location) -> Config:
    """A LoRA run that began without adapters on its experts goes on without them."""
    if not config.lora.rank or "experts" in config.lora.model_fields_set or not (path / "config.toml").exists():
        return config
    lora = config.lora.model_copy(update={"experts": recorded_settings(path).lora.experts})
    return config.model_copy(update={"lora": lora})


def _at_recorded_revision(config: Config, path: Location) -> Config:
    """The settings with the hub model pinned to the commit that the run began with, if the hub has moved on."""
    with suppress(OSError, KeyError, TypeError, ValueError):
        revision = read_marker(path)["model"]["revision"]
        has_moved = model_identity(config.model).get("revision", revision) != revision
        if has_moved and "model" not in (changed_settings(path, config) or {}):
            log.info("%s has a newer revision on the hub. The run goes on from %s.", config.model, revision)
            return config.model_copy(update={"model": f"{split_revision(config.model)[0]}@{revision}"})
    return config


def _check_results(directory: RunDirectory, config: Config, checkpoint: Checkpoint | None) -> None:
    """Only a run that was killed before its first checkpoint starts again by itself."""
    model_step = directory.model_step()
    if checkpoint is None and (model_step or read_marker(directory.path).get("checkpointed")):
        raise UsageError(
            f"{directory.path} holds the results of a run, but no checkpoint to resume it from. "
            f"Restore its checkpoints folder, or {START_ANEW}."
        )
    if checkpoint and (step := max(checkpoint.step, model_step or 0)) > config.steps:
        raise UsageError(f"{directory.path} is already at step {step}, past steps = {config.steps}.")


def _check_settings(path: Location, config: Config, changes: Mapping[str, str], changeable: tuple[str, ...]) -> None:
    recorded = read_marker(path).get("model", {}).get("revision")
    pins = recorded and split_revision(config.model)[1] == recorded
    if refused := [
        line for key, line in changes.items() if not (key.startswith(changeable) or (key == "model" and pins))
    ]:
        lines = "\n  ".join(refused)
        raise UsageError(
            f"{path} holds a run with other settings:\n  {lines}\nRestore them to resume it, or {START_ANEW}."
        )


def _check_base_unused(path: Location, config: Config) -> None:
    """A checkpoint of full fine-tuning holds every trained weight. An adapter and a reference model need the base."""
    if config.lora.rank or config.objective.needs_reference:
        raise UsageError(
            f'The weights of model = "{config.model}" have changed since the run in {path} began, and its '
            f"{'LoRA adapter' if config.lora.rank else 'reference model'} needs the old ones. "
            f"Restore them, or {START_ANEW}."
        )


def _other_digests(config: Config) -> dict[str, str]:
    evaluation, objective = config.eval, config.objective
    others = [item for item in evaluation.sampling.items() if item[0] != "temperature"]
    digests = {"the evaluation's settings": digest([evaluation.tasks, evaluation.temperature, *others])}
    if objective.teacher and not objective.teacher_is_remote:
        digests["the weights of the teacher"] = model_identity(objective.teacher)["digest"]
    for file in (name.rpartition(":")[0] for name in (objective.advantage, objective.loss) if ".py:" in name):
        with suppress(OSError):  # the trainer reports a file that is missing
            digests[file] = digest([user_path(file).read_bytes()])
    return digests


def changed_settings(path: Location, config: Config) -> dict[str, str] | None:
    """How the settings differ from those in `config.toml`, or None if there is no such file."""
    return differences(stored(recorded_settings(path)), stored(config)) if (path / "config.toml").exists() else None


def _settings_in(file: Location) -> dict[str, Any]:
    if isinstance(file, Path):
        return read_file(file)
    try:
        return tomllib.loads(file.read_text())
    except ValueError as error:
        raise UsageError(f"{file} is not valid TOML: {error}.") from error
