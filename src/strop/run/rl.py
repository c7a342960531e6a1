"""`strop rl`: check what can be checked quickly, claim the directory, then train."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

from strop.core.errors import UsageError
from strop.envs.env import Env
from strop.run.config import Source, resolve
from strop.run.directory import CHANGEABLE, RunDirectory, claim, keep_settings
from strop.run.display import showing
from strop.run.environments import load_envs
from strop.run.interruption import run_interruptibly
from strop.run.result import RunResult
from strop.run.settings import Config, check_trainable

log = logging.getLogger("strop")


def rl(config: Source) -> RunResult:
    """Train by reinforcement learning, or resume the run that is in `output_dir`.

    `config` is the path of a TOML file, or a dict of the same shape, whose `env` list may also hold `Env` objects.
    """
    settings, objects = resolve(config)
    check_trainable(settings)
    with showing("step") as progress:
        envs = load_envs(settings, objects)
        _check_tasks(settings, envs)
        output_dir = settings.output_dir or "runs/" + re.sub(r"[^\w+.-]", "-", "+".join(envs))[:100]
        settings = settings.model_copy(update={"output_dir": output_dir})
        directory = RunDirectory(Path(output_dir).expanduser())
        with claim(directory.path, "rl"):
            checkpoint = directory.checkpoints.newest()
            if checkpoint and checkpoint.step > settings.steps:
                raise UsageError(
                    f"{directory.path} is already at step {checkpoint.step}, past steps = {settings.steps}."
                )
            trained = checkpoint or any(row.get("reward") is not None for row in directory.metrics())
            keep_settings(directory.path, settings, CHANGEABLE if trained else None)

            from strop.run.training import train  # torch takes seconds to import, so every quick check comes first

            run_interruptibly(train(settings, envs, directory, checkpoint, progress))
            return RunResult(directory.path, directory.model, directory.metrics())


def _check_tasks(config: Config, envs: Mapping[str, Env]) -> None:
    for settings, (label, env) in zip(config.env, envs.items(), strict=True):
        if settings.weight and not env.tasks:
            raise UsageError(
                f'The environment "{label}" has no training tasks. Set its weight = 0 to only evaluate it.'
            )
        if config.eval.every and not env.eval_tasks:
            log.info('The environment "%s" has no eval_tasks, so it is not evaluated.', label)
