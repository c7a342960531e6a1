"""`strop rl`: check what can be checked quickly, claim the directory, then train."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

from rich.progress import Progress

from strop.commands.config import Config, OnStep, Source, check_stopping, check_trainable, load_envs, resolve
from strop.commands.eval.directory import move_evaluation_aside
from strop.commands.launching import in_slurm_job, launch_all, launch_others, role_settings, submit, why_not_portable
from strop.commands.resume import CHANGEABLE, as_recorded, prepare_run
from strop.core.errors import UsageError
from strop.core.garbage import gc_paused
from strop.core.interruption import run_interruptibly
from strop.core.paths import from_current_directory
from strop.envs.env import Env
from strop.launch.roles import Topology
from strop.model.hub import asking_hub_once
from strop.orchestrator.workers import Worker
from strop.run.directory import RunDirectory, claim
from strop.run.display import showing
from strop.run.inputs import environment_digests
from strop.run.result import RunResult, read_result
from strop.storage.paths import located

log = logging.getLogger("strop")


@from_current_directory()
@asking_hub_once()
def rl(config: Source, *, on_step: OnStep | None = None) -> RunResult:
    """Train by reinforcement learning, or resume the run that is in `output_dir`.

    `config` is the path of a TOML file, or a dict of the same shape, whose `env` list may also hold `Env` objects.
    With `launch.mode = "slurm"` this returns once the job is submitted, and the result's `job` is its id.
    `on_step` is called with each step's metrics. If it returns True, the run ends as if that were its last step.
    """
    settings, objects = resolve(config)
    check_trainable(settings)
    check_stopping(settings, on_step)
    with showing("step") as progress:
        if settings.launch.mode == "slurm":  # load the environments now, to report a mistake before the job queues
            return submit(_with_output_dir(settings, _load(settings, objects)), "rl")
        if settings.launch.mode != "inline":
            if not (reason := "on_step is a function of this process" if on_step else why_not_portable(settings)):
                if settings.output_dir:  # every role must load the same revision
                    settings = as_recorded(settings, located(settings.output_dir))
                return read_result(launch_all(settings, progress))
            log.info("The orchestrator stays in this process, because %s.", reason)
        return _run(settings, objects, progress, on_step=on_step)


@from_current_directory()
@asking_hub_once()
def orchestrator(source: Source) -> None:
    """`strop orchestrator`: the training loop, against a trainer and servers that are already running."""
    config, topology = role_settings(source)
    check_trainable(config)
    if not topology.trainer or not topology.servers:
        raise UsageError(
            "`strop orchestrator` starts no other role, so it needs trainer.url and inference.urls. "
            "Set them to where `strop trainer` and `strop inference` listen, or use `strop rl`."
        )
    with showing("step") as progress:
        result = _run(config, {}, progress, topology)
    if not topology.own_url:  # otherwise a launcher started it, and prints the result
        print(result)


@from_current_directory()
@asking_hub_once()
def worker() -> None:
    """An environment worker, as a launcher starts it."""
    from strop.commands.build import load_template, open_runner

    async def serve() -> None:
        async with open_runner(config, service, template) as runner:
            await service.serve(runner, str(topology.own_url), str(topology.key))

    config, topology = role_settings({})
    with showing("group"):
        service, template = Worker(load_envs(config, {})), load_template(config)
        run_interruptibly(serve(), announce=False)


def slurm_job(config: Config) -> None:
    with showing("step") as progress:
        if not config.output_dir:
            config = _with_output_dir(config, load_envs(config, {}))
        config = as_recorded(config, located(str(config.output_dir)))
        in_slurm_job(config, lambda: launch_all(config, progress))


def _run(
    settings: Config,
    objects: Mapping[int, Env],
    progress: Progress,
    given: Topology | None = None,
    on_step: OnStep | None = None,
) -> RunResult:
    """Be the orchestrator. Unless a topology is `given`, start the other roles that are needed."""
    envs = _load(settings, objects)
    settings = _with_output_dir(settings, envs)
    if isinstance(location := located(str(settings.output_dir)), Path):
        move_evaluation_aside(location, "rl")
    with claim(location, "rl") as path:
        directory = RunDirectory(path)
        checkpoint = directory.checkpoints.newest()
        settings = prepare_run(directory, settings, checkpoint, CHANGEABLE, environment_digests(envs))
        with launch_others(settings, "rl", given) as (topology, child_failed):
            with gc_paused():  # torch takes seconds to import, so checks come first
                from strop.commands.training import Run, train_rl

            run = Run(settings, topology, directory, checkpoint, progress, child_failed, on_step)
            run_interruptibly(train_rl(run, envs))
        return read_result(str(settings.output_dir))


def _with_output_dir(settings: Config, envs: Mapping[str, Env]) -> Config:
    output_dir = settings.output_dir or "runs/" + re.sub(r"[^\w+.-]", "-", "+".join(envs))[:100]
    return settings.model_copy(update={"output_dir": output_dir})


def _load(config: Config, objects: Mapping[int, Env]) -> dict[str, Env]:
    envs = load_envs(config, objects)
    for settings, (label, env) in zip(config.env, envs.items(), strict=True):
        if settings.weight and not env.tasks:
            raise UsageError(
                f'The environment "{label}" has no training tasks. Set its weight = 0 to only evaluate it.'
            )
        if config.eval.every and not env.eval_tasks:
            log.info('The environment "%s" has no eval_tasks, so it is not evaluated.', label)
    if (config.eval.patience or config.checkpoint.keep_best) and not any(env.eval_tasks for env in envs.values()):
        raise UsageError("eval.patience and checkpoint.keep_best need evaluations, and no environment has eval_tasks.")
    return envs
