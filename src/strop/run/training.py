"""Wire sampler, trainer and orchestrator together in one process."""

import copy
import logging
from collections.abc import Mapping
from functools import partial

from rich.progress import Progress

from strop.algorithms.objective import Objective
from strop.chat.template import Template
from strop.envs.env import Env
from strop.inference.engine import Engine
from strop.model.device import choose_device, compute_dtype, keep_freed_memory
from strop.model.files import export, load_model, load_tokenizer, locate
from strop.orchestrator.evaluation import Evaluation
from strop.orchestrator.loop import Orchestrator, Position
from strop.orchestrator.rollouts import Rollouts
from strop.orchestrator.schedule import Schedule
from strop.run.checkpoints import Checkpoint
from strop.run.directory import RunDirectory
from strop.run.files import new_folder
from strop.run.journal import RunJournal
from strop.run.player import playing
from strop.run.settings import Config
from strop.trainer.optimizer import Optimizer, learning_rate
from strop.trainer.trainer import Trainer

log = logging.getLogger("strop")


async def train(
    config: Config, envs: Mapping[str, Env], directory: RunDirectory, checkpoint: Checkpoint | None, progress: Progress
) -> None:
    keep_freed_memory()  # before any thread starts
    device = choose_device(config.device)
    dtype = compute_dtype(device, config.dtype)
    folder = locate(config.model)
    log.info(
        "Training %s on %s in %s, into %s.", config.model, device, str(dtype).removeprefix("torch."), directory.path
    )
    template, model = Template(load_tokenizer(folder)), load_model(folder, device)

    objective = Objective(config.objective, config.rollout.max_tokens, config.rollout.temperature)
    optimizer = Optimizer(model, dtype, config.optimizer)
    # Without staleness nothing is sampled while the weights change, so one copy of them serves both.
    engine = Engine(
        copy.deepcopy(model) if config.rollout.max_staleness else model, template.tokenizer, config.inference
    )
    rates = partial(learning_rate, config.optimizer, steps=config.steps)
    trainer = Trainer(model, optimizer, objective.loss, rates, config.trainer)

    if checkpoint:
        log.info("Resuming from step %d.", checkpoint.step)
        trainer.restore(checkpoint.folder, checkpoint.step)
    directory.rewind(checkpoint.step if checkpoint else -1)

    async with playing(config, engine, template) as player:
        weights = {label: settings.weight for label, settings in zip(envs, config.env, strict=True)}
        rollouts = Rollouts(Schedule(envs, weights, config.seed), player, config.rollout)
        if checkpoint:
            rollouts.restore(checkpoint.rollouts)
        evaluation = Evaluation(envs, player, config.eval, config.seed)
        journal = RunJournal(directory, config, objective, trainer, progress)
        position = Position(trainer.version, rollouts.state())
        await Orchestrator(rollouts, evaluation, objective, trainer, engine, journal, position, config.steps).run()
    with new_folder(directory.model) as draft:
        export(draft, model, optimizer.masters, template.tokenizer)
