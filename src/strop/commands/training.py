"""Wire a source of batches, the trainer and the logger into the training loop. This imports torch."""

import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from rich.progress import Progress
from transformers import PreTrainedTokenizerBase

from strop.algorithms.objective import Objective
from strop.chat.transcript import Transcriber
from strop.commands.build import (
    SyncWeights,
    check_takes_images,
    load_template,
    open_runner,
    open_sampler,
    open_trainer,
    prompts_have_images,
    typical_prompt_tokens,
)
from strop.commands.colocation import make_room_for_trainer, sleeping_servers
from strop.commands.config import Config, OnStep
from strop.commands.memory import MemoryModel
from strop.core.batch import Learner
from strop.core.interruption import FailureWatcher, cancel_on_failure
from strop.core.settings import stored
from strop.envs.env import Env
from strop.inference.client.remote import RemoteSampler
from strop.inference.engine.engine import Engine
from strop.ipc.peer import any_peer_lost
from strop.launch.agent import heartbeat
from strop.launch.roles import Topology
from strop.model.device import choose_device, keep_freed_memory
from strop.model.hub import CheckpointBase
from strop.orchestrator.admission import Admission
from strop.orchestrator.loop import BatchSource, Loop, Position
from strop.orchestrator.rl import Evaluation, RolloutSource
from strop.orchestrator.rollouts import Rollouts, tuned_gc
from strop.orchestrator.sft import Dataset, ExampleSource
from strop.orchestrator.tasks import TaskSampler
from strop.orchestrator.workers import dispatching
from strop.run.checkpoints import Checkpoint
from strop.run.directory import RunDirectory, keep_tokenizer
from strop.run.logger import RunLogger
from strop.run.model_folder import finish_model
from strop.run.ownership import read_marker

log = logging.getLogger("strop")

OpenSource = Callable[[Learner, RunLogger, Config], AbstractAsyncContextManager[tuple[BatchSource, SyncWeights]]]
"""Its `Config` has the sizes that the memory model chose."""


@dataclass(frozen=True)
class Run:
    """A run whose output directory this process owns. `child_failed` raises if one of its subprocesses fails."""

    config: Config
    topology: Topology
    directory: RunDirectory
    checkpoint: Checkpoint | None
    progress: Progress
    child_failed: FailureWatcher
    on_step: OnStep | None = None


async def train_rl(run: Run, envs: Mapping[str, Env]) -> None:
    keep_freed_memory()  # before any thread starts
    config, topology = run.config, run.topology
    log.info("Training %s into %s.", config.model, run.directory.path)
    template = load_template(config)
    check_takes_images(config, template, envs.values())
    keep_tokenizer(run.directory.path, template.tokenizer)
    objective = Objective(config.objective, config.rollout.max_tokens, config.rollout.temperature)
    weights = {label: settings.weight for label, settings in zip(envs, config.env, strict=True)}
    trained = [env for label, env in envs.items() if weights[label]]
    prompt, has_images = typical_prompt_tokens(template, trained), prompts_have_images(trained)

    @asynccontextmanager
    async def open_source(
        trainer: Learner, logger: RunLogger, sized: Config
    ) -> AsyncIterator[tuple[BatchSource, SyncWeights]]:
        async with AsyncExitStack() as stack:
            sampler, sync_weights = await stack.enter_async_context(
                open_sampler(
                    sized, topology, template.tokenizer, trainer, template.processor if template.takes_images else None
                )
            )
            runner = await stack.enter_async_context(open_runner(config, sampler, template))
            # On a CPU the engine's batches must not depend on timing, or a run could not be repeated bit for bit.
            if not (isinstance(sampler, Engine) and sampler.model.device.type == "cpu"):
                capacity = config.inference.max_sequences * max(len(topology.servers), 1)
                runner = replace(runner, admission=Admission(capacity))
            if topology.workers:
                workers = dispatching(runner, topology.workers, str(topology.key), config.launch.startup_seconds)
                runner = await stack.enter_async_context(workers)
            kept, routing_start = bool(config.rollout.truncation), 0 if config.trainer.router_replay else None
            training = replace(runner, params=replace(runner.params, return_kept=kept, routing_start=routing_start))
            rollouts = Rollouts(TaskSampler(envs, weights, config.seed, config.rollout), training, config.rollout)
            if run.checkpoint:
                rollouts.restore(run.checkpoint.rollouts)
            evaluation = Evaluation(envs, runner, config.eval, config.seed)

            @asynccontextmanager
            async def sampling() -> AsyncIterator[None]:
                if isinstance(sampler, Engine) and sampler.activations:
                    sampler.activations.open()
                yield
                if isinstance(sampler, RemoteSampler):
                    await sampler.sleep(sleeping_servers(config, topology))
                elif isinstance(sampler, Engine) and not topology.trainer:
                    sampler.free_cache()

            yield (
                RolloutSource(envs, rollouts, evaluation, objective, logger, sampling, config.seed),
                sync_weights,
            )

    with tuned_gc(config.rollout):
        await _train(run, "rl", open_source, prompt, has_images, template.tokenizer)


async def train_sft(run: Run, dataset: Dataset, transcriber: Transcriber) -> None:
    log.info("Training %s into %s. %s", run.config.model, run.directory.path, dataset.described(run.config.steps))

    async def no_sampler(version: int) -> None:
        """Nothing is sampled, so no weights are sent."""

    def open_source(
        trainer: Learner, logger: RunLogger, sized: Config
    ) -> AbstractAsyncContextManager[tuple[BatchSource, SyncWeights]]:
        return nullcontext((ExampleSource(dataset, trainer, run.config.eval), no_sampler))

    longest = max(len(each.token_ids) for example in dataset.training for side in example.sides for each in side)
    has_images, tokenizer = any(example.sources for example in dataset.training), transcriber.template.tokenizer
    await _train(run, "sft", open_source, longest, has_images, tokenizer, transcriber.added_stop_id)


def _fitted_memory(run: Run, tokens: int | None, has_images: bool, *, is_sft: bool) -> MemoryModel:
    device, has_sampler = choose_device(run.config.device), not (is_sft or run.topology.servers)
    memory = MemoryModel.of(run.config, device, tokens, is_sft=is_sft, has_sampler=has_sampler, has_images=has_images)
    return memory.fitted()


async def _train(
    run: Run,
    command: str,
    open_source: OpenSource,
    tokens: int | None,
    has_images: bool,
    tokenizer: PreTrainedTokenizerBase,
    added_stop_id: int | None = None,
) -> None:
    """`tokens` is the length of the longest prompt or example, if that is known."""
    config, directory, checkpoint = run.config, run.directory, run.checkpoint
    step = checkpoint.step if checkpoint else 0

    identity = read_marker(directory.path).get("model", {})
    base = CheckpointBase.of_run(config.model, config.lora.model_dump(), identity, added_stop_id)

    def status() -> dict[str, Any]:
        return {"output_dir": config.output_dir, "step": directory.last_row.get("step", step)}

    async with (
        cancel_on_failure(run.child_failed),
        any_peer_lost() as lost,
        cancel_on_failure(lost),
        AsyncExitStack() as stack,
    ):
        memory = None  # a trainer in another process sizes itself, for its own device
        if not run.topology.trainer:
            await make_room_for_trainer(config, run.topology)
            memory = _fitted_memory(run, tokens, has_images, is_sft=command == "sft")
        trainer = await stack.enter_async_context(open_trainer(config, run.topology, memory))
        logger = RunLogger(
            directory, run.progress, trainer.save, config.checkpoint, config.log, step, config.steps, asdict(base)
        )
        patience = max(config.rollout.timeout_seconds, config.launch.startup_seconds)
        sized = memory.config if memory else config
        async with open_source(trainer, logger, sized) as (source, sync_weights), heartbeat(status, patience):
            if checkpoint:
                log.info("Resuming from step %d.", step)
            await trainer.start(str(checkpoint.folder) if checkpoint else None)
            directory.rewind(step if checkpoint else -1)  # rewind only after the checkpoint has loaded successfully
            schedule = partial(config.optimizer.learning_rate, steps=config.steps)
            position, every, stop = Position(step, source.state()), config.eval.every, partial(_should_stop, run, step)
            loop = Loop(source, trainer, sync_weights, schedule, logger, position, config.steps, every, stop)
            with logger.open(stored(config)):
                await loop.run()
                if directory.model_step() != loop.position.step:
                    with directory.new_model() as draft:
                        await trainer.export(str(draft))
                        finish_model(draft, stored(config), command, directory.metrics(), tokenizer, base.stop_id)


def _should_stop(run: Run, first_step: int, step: int) -> bool:
    """Call `on_step` for each new step, and apply `eval.patience`."""
    row, patience = run.directory.last_row, run.config.eval.patience
    try:
        answer = run.on_step(dict(row)) if run.on_step and step > first_step else None
    except StopIteration:
        answer = True
    if answer is True or answer is np.True_:
        log.info("Stopping after step %d, as on_step asks.", step)
        return True
    if patience and step < run.config.steps and "time/eval" in row and (scores := run.directory.scores()):
        best = max(scores, key=scores.__getitem__)
        if sum(later > best for later in scores) >= patience:
            log.info("Stopping after step %d: step %d still has the best evaluation (eval.patience).", step, best)
            return True
    return False
