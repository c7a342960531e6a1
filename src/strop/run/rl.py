"""`strop rl`: check what can be checked quickly, claim the directory, then train."""

import logging
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from rich.progress import Progress

from strop.core.errors import UsageError
from strop.envs.env import Env
from strop.run.config import Source, resolve
from strop.run.directory import CHANGEABLE, RunDirectory, claim, keep_settings
from strop.run.display import showing
from strop.run.environments import load_envs
from strop.run.eval.directory import make_way
from strop.run.interruption import Alarm, never, run_interruptibly
from strop.run.launch.handover import Wiring, obstacle, wired
from strop.run.launch.launcher import beside, launch
from strop.run.launch.slurm.script import Submitted, submit
from strop.run.result import RunResult, read_result
from strop.run.settings import Config, check_trainable
from strop.transport.storage import located

log = logging.getLogger("strop")

Starter = Callable[[Config], AbstractContextManager[tuple[Config, Alarm]]]


def rl(config: Source) -> RunResult:
    """Train by reinforcement learning, or resume the run that is in `output_dir`.

    `config` is the path of a TOML file, or a dict of the same shape, whose `env` list may also hold `Env` objects.
    With `launch.mode = "slurm"` this returns once the job is submitted, and the result's `job` is its id.
    """
    settings, objects = resolve(config)
    check_trainable(settings)
    with showing("step") as progress:
        if settings.launch.mode == "slurm":
            return _submit(settings, objects)
        if settings.launch.mode != "inline":
            if not (reason := obstacle(settings)):
                return read_result(RunDirectory(located(launch(settings, progress))))
            log.info("The orchestrator stays in this process, because %s.", reason)
        return _run(settings, objects, progress, beside)


def orchestrate(config: Source, wiring: Wiring) -> RunResult:
    """The orchestrator alone. `wiring` adds to the settings, and is not kept with the run."""
    settings, objects = resolve(config)
    check_trainable(settings)
    if not (remote := wired(settings, wiring)).trainer.url or not remote.inference.urls:
        raise UsageError(
            "`strop orchestrator` starts no other role, so it needs trainer.url and inference.urls. "
            "Set them to where `strop trainer` and `strop inference` listen, or use `strop rl`."
        )
    with showing("step") as progress:
        return _run(settings, objects, progress, lambda settings: nullcontext((wired(settings, wiring), never)))


def _submit(settings: Config, objects: Mapping[int, Env]) -> Submitted:
    envs = load_envs(settings, objects)  # so that a mistake does not wait in the queue
    _check_tasks(settings, envs)
    settings = with_output_dir(settings, envs)
    so_far = read_result(RunDirectory(located(str(settings.output_dir))))
    return Submitted(**vars(so_far), job=submit(settings))


def _run(settings: Config, objects: Mapping[int, Env], progress: Progress, start_others: Starter) -> RunResult:
    envs = load_envs(settings, objects)
    _check_tasks(settings, envs)
    settings = with_output_dir(settings, envs)
    if isinstance(location := located(str(settings.output_dir)), Path):
        make_way(location)
    with claim(location, "rl") as path:
        directory = RunDirectory(path)
        checkpoint = directory.checkpoints.newest()
        if checkpoint and checkpoint.step > settings.steps:
            raise UsageError(f"{directory.path} is already at step {checkpoint.step}, past steps = {settings.steps}.")
        trained = checkpoint or any(row.get("reward") is not None for row in directory.metrics())
        keep_settings(directory.path, settings, CHANGEABLE if trained else None)

        with start_others(settings) as (settings, child_failed):
            from strop.run.training import train  # torch takes seconds to import, so every quick check comes first

            run_interruptibly(train(settings, envs, directory, checkpoint, progress, child_failed))
        return read_result(directory)


def with_output_dir(settings: Config, envs: Mapping[str, Env]) -> Config:
    output_dir = settings.output_dir or "runs/" + re.sub(r"[^\w+.-]", "-", "+".join(envs))[:100]
    return settings.model_copy(update={"output_dir": output_dir})


def _check_tasks(config: Config, envs: Mapping[str, Env]) -> None:
    for settings, (label, env) in zip(config.env, envs.items(), strict=True):
        if settings.weight and not env.tasks:
            raise UsageError(
                f'The environment "{label}" has no training tasks. Set its weight = 0 to only evaluate it.'
            )
        if config.eval.every and not env.eval_tasks:
            log.info('The environment "%s" has no eval_tasks, so it is not evaluated.', label)
