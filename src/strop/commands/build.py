"""Build the trainer, the sampler and the rollout runner that the settings describe. This imports torch."""

import copy
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedTokenizerBase

from strop.algorithms.objective import Objective
from strop.chat.chat import Chat, template_variables
from strop.chat.template import Template
from strop.chat.transcript import Transcriber
from strop.commands.config import Config
from strop.commands.launching import shared_settings, trainer_key
from strop.commands.memory import GIB, MemoryModel, sampler_cache_gib
from strop.core.batch import Learner
from strop.core.concurrency import together
from strop.core.errors import StropError, UsageError
from strop.core.images import Processor
from strop.core.sampler import Sampler
from strop.core.task import Task, has_images, label_of
from strop.data.tasks import MAX_INVALID_FRACTION
from strop.envs.env import Env, toolbox_of
from strop.inference.client.images import VllmImages
from strop.inference.client.remote import RemoteSampler, Replica
from strop.inference.client.teacher import RemoteTeacher
from strop.inference.engine.cpu_decoder import activation_cache
from strop.inference.engine.engine import Engine
from strop.ipc.peer import ServerClient, root_url
from strop.launch.roles import Topology
from strop.model import lora
from strop.model.device import choose_device, compute, compute_dtype, device_memory, keep_freed_memory, rank_device
from strop.model.hub import locate
from strop.model.loading import load_model, load_processor, load_tokenizer, read_limits
from strop.model.model import Model
from strop.model.shape import read_shape
from strop.orchestrator.rollouts import RolloutRunner
from strop.tinker.trainer import AdapterTrainer
from strop.trainer.client import RemoteTrainer
from strop.trainer.gradient import Gradient
from strop.trainer.optimizer import Optimizer
from strop.trainer.reference import FrozenModel, LocalFrozenModel, RemoteFrozenModel
from strop.trainer.trainer import Trainer
from strop.weight_sync.adapter import Adapters
from strop.weight_sync.broadcast import Broadcast
from strop.weight_sync.files import Files
from strop.weight_sync.method import WeightSync

if TYPE_CHECKING:
    from strop.server.service import Service

MEASURED_PROMPTS = 16
Shard = Callable[[Model], None] | None
SyncWeights = Callable[[int], Awaitable[None]]
"""Gives the sampler the trainer's current weights, under a version number."""


@asynccontextmanager
async def open_trainer(config: Config, topology: Topology, memory: MemoryModel | None = None) -> AsyncIterator[Learner]:
    async with AsyncExitStack() as stack:
        if topology.trainer:
            remote = RemoteTrainer(topology.trainer, trainer_key(topology), shared_settings(config), config.launch)
            stack.push_async_callback(remote.close)
            await remote.connect()
            yield remote
            await remote.finish()
        else:
            stack.push_async_callback((local := build_trainer(config, memory=memory)).close)
            yield local


@asynccontextmanager
async def open_sampler(
    config: Config,
    topology: Topology,
    tokenizer: PreTrainedTokenizerBase,
    trainer: Learner,
    processor: Processor | None = None,
) -> AsyncIterator[tuple[Sampler, SyncWeights]]:
    if isinstance(trainer, Trainer) and not topology.servers:
        model, activations = trainer.model, None
        if model.lora:
            model = lora.without_adapter(model)
        # A synchronous run never samples during an update, so only an asynchronous one needs its own copy.
        elif config.rollout.max_staleness:
            model = copy.deepcopy(model)
        else:
            trainer.reuse(activations := activation_cache(model, int((config.inference.activations_gib or 0) * GIB)))
        engine = Engine(model, tokenizer, config.inference, activations)
        yield engine, lambda version: engine.update(trainer.weights(version))
        return

    async with AsyncExitStack() as stack:
        roots = dict.fromkeys(map(root_url, topology.servers))
        servers = [ServerClient("inference server", root, topology.servers_key, config.launch) for root in roots]
        method = choose_weight_sync(config, topology, trainer, servers)
        stack.push_async_callback(method.close)
        for server in servers:
            stack.push_async_callback(server.close)
        vllm_images = VllmImages(tokenizer, processor) if processor else None
        replicas = [Replica(server, method, config.inference.max_sequences, vllm_images) for server in servers]
        encode = partial(tokenizer.encode, add_special_tokens=False)
        await together(replica.connect(config.model, encode) for replica in replicas)
        if config.rollout.truncation:
            await together(replica.check_returns_kept() for replica in replicas)
        sampler = (
            RemoteSampler(replicas, config.rollout.group_size)
            if servers
            else load_engine(
                config, tokenizer, config.lora.quantize, 0 < torch.cuda.device_count() <= config.trainer.processes
            )
        )

        async def sync_weights(version: int) -> None:
            weights = await method.publish(version)
            if isinstance(sampler, Engine) and isinstance(method, Files):
                weights = await compute(partial(method.read, weights, sampler.model))
            await sampler.update(weights)

        yield sampler, sync_weights


def choose_weight_sync(
    config: Config, topology: Topology, trainer: Learner, servers: Sequence[ServerClient]
) -> WeightSync:
    folder = topology.weights_dir or f"{str(config.output_dir).rstrip('/')}/weights"
    if config.lora.rank:
        return Adapters(trainer, folder, kept=2 + config.rollout.max_staleness, spill=topology.spill_dir)
    if servers and config.inference.weight_transfer == "broadcast":
        return Broadcast(trainer, servers, config.launch.freeze_seconds)
    return Files(trainer, folder, spill=topology.spill_dir)


@asynccontextmanager
async def open_runner(config: Config, sampler: Sampler, template: Template) -> AsyncIterator[RolloutRunner]:
    gateway = None

    @asynccontextmanager
    async def host(chat: Chat) -> AsyncIterator[str]:
        from strop.server.gateway import Gateway  # most runs never ask for a URL, and need no web framework

        nonlocal gateway
        if gateway is None:
            gateway = Gateway(config.model, template, sampler.context_tokens)
            stack.push_async_callback(gateway.close)
        async with gateway.host(chat) as url:
            yield url

    async with AsyncExitStack() as stack:
        yield RolloutRunner(sampler, template, config.rollout.sampling(), config.rollout.timeout_seconds, host)


def load_template(config: Config) -> Template:
    folder = locate(config.model)
    tokenizer = load_tokenizer(folder)
    return Template(tokenizer, config.rollout.chat_template_kwargs, load_processor(folder, config.processor_kwargs))


def check_takes_images(config: Config, template: Template, envs: Iterable[Env]) -> None:
    """For a model that takes only text, a task with an image is like an invalid row: a few are let through."""
    tasks = [] if template.takes_images else [task for env in envs for task in chain(env.tasks, env.eval_tasks)]
    if not (found := list(filter(has_images, tasks))):
        return
    problem = f"{label_of(found[0])}: the prompt has an image, and strop can give {config.model} only text"
    skips = len(found) < len(tasks) and any(env.options.get("skip_invalid") for env in config.env)
    if len(found) > MAX_INVALID_FRACTION * len(tasks) and not skips:
        raise UsageError(
            f"{problem}. Use one of the vision models that docs/guides/images.md lists, or remove the images."
        )
    logging.getLogger("strop").warning("%s. Its rollouts are left out (%d such tasks in all).", problem, len(found))


def prompt_tokens(template: Template, env: Env, task: Task) -> int:
    messages, tools, variables = task.messages, toolbox_of(env), template_variables(task)
    return len(template.prompt_ids(messages, tools.schemas if tools else None, variables)) if messages else 0


def typical_prompt_tokens(template: Template, envs: Iterable[Env]) -> int | None:
    """The longest of each environment's first few prompts, or None if the environments make their own."""
    lengths = [0]
    for env in envs:
        for task in env.tasks[:MEASURED_PROMPTS]:
            with suppress(StropError):  # the task's own rollouts report that
                lengths.append(prompt_tokens(template, env, task))
    return max(lengths) or None


def prompts_have_images(envs: Iterable[Env]) -> bool:
    return any(has_images(task) for env in envs for task in env.tasks)


def load_transcriber(config: Config) -> tuple[Transcriber, int]:
    """The tokenizer of SFT's conversations, and the model's context length."""
    template, (context, stop_ids) = load_template(config), read_limits(locate(config.model))
    return Transcriber(template, {*stop_ids, template.tokenizer.eos_token_id}), context


def load_engine(
    config: Config, tokenizer: PreTrainedTokenizerBase, quantize: str | None = None, shares_gpu: bool = False
) -> Engine:
    """An engine with a model of its own. One that is to take a trainer's adapters needs that trainer's `quantize`."""
    keep_freed_memory()
    folder, device, settings = locate(config.model), choose_device(config.device), config.inference
    dtype = compute_dtype(device, config.dtype)
    if not settings.cache_gib:
        size = sampler_cache_gib(read_shape(folder), device_memory(device, dtype), quantize, shares_gpu)
        settings = settings.model_copy(update={"cache_gib": size})
    model = load_model(folder, device, dtype, quantize=quantize, processor_kwargs=config.processor_kwargs)
    _log_implementation(model)
    return Engine(model, tokenizer, settings)


def _log_implementation(model: Model) -> None:
    logging.getLogger("strop").info("This %s model runs on %s.", model.config.model_type, model.runs_on)


def build_trainer(config: Config, local_rank: int | None = None, memory: MemoryModel | None = None) -> Trainer:
    """With a `local_rank`, this process is one of the ranks that torchrun started, and holds a shard.

    `memory` is the fitted memory model, from a caller that knows how long the sequences are.
    """
    objective = Objective(config.objective, config.rollout.max_tokens, config.rollout.temperature)
    device, dtype, shard = _placement(config, local_rank)
    memory = memory or MemoryModel.of(config, device, None, is_sft=bool(config.data.path), has_sampler=False).fitted()
    settings = memory.config.trainer
    frozen = {"teacher": _teacher(config, device, dtype, shard)} if config.objective.teacher else {}
    _log_implementation(model := _policy(config, device, dtype, shard))
    if config.objective.needs_reference:
        reference = model if model.lora else _frozen(config, config.model, device, dtype, shard)
        reference.vision = model.vision
        frozen["reference"] = LocalFrozenModel(reference)
    gradient = Gradient(model, objective.loss, config.objective.needs_entropy, memory.chunk_logits)
    optimizer = Optimizer(model, dtype, config.optimizer, bool(settings.offload_optimizer))
    # With LoRA, the temporaries of each step would fragment the heap further.
    returns_memory = memory.saves_memory or (device.type == "cpu" and bool(model.lora))
    return Trainer(gradient, optimizer, settings, frozen, returns_memory)


def build_adapter_trainer(
    config: Config, local_rank: int | None = None, memory: MemoryModel | None = None
) -> AdapterTrainer:
    """As `build_trainer`, for `strop tinker`."""
    device, dtype, shard = _placement(config, local_rank)
    memory = memory or MemoryModel.of(config, device, None, is_sft=False, has_sampler=False).fitted()
    _log_implementation(model := _frozen(config, config.model, device, dtype, shard, config.lora.quantize))
    return AdapterTrainer(model, dtype, memory.config.trainer, memory.chunk_logits, device.type == "cpu")


def _placement(config: Config, local_rank: int | None) -> tuple[torch.device, torch.dtype, Shard]:
    device = choose_device(config.device) if local_rank is None else rank_device(config.device, local_rank)
    dtype = compute_dtype(device, config.dtype)
    logging.getLogger("strop").info("The trainer runs on %s in %s.", device.type, str(dtype).removeprefix("torch."))
    shard: Shard = None
    if local_rank is not None:
        from strop.trainer import sharding  # FSDP takes a second to import

        sharding.join(device, config.launch.startup_seconds)
        shard = partial(sharding.shard, device=device, dtype=dtype)
    return device, dtype, shard


def _policy(config: Config, device: torch.device, dtype: torch.dtype, shard: Shard) -> Model:
    def prepare(model: Model) -> None:
        if config.lora.rank:
            lora.attach(model, config.lora)
        if config.objective.advantage == "gae":
            model.add_value_head()
        if shard:
            shard(model)

    frozen = bool(config.lora.rank)  # the base weights then need no float32 master copy
    model = load_model(
        locate(config.model),
        device,
        dtype if frozen else torch.float32,
        shard and prepare,
        frozen=frozen,
        quantize=config.lora.quantize,
        processor_kwargs=config.processor_kwargs,
    )
    if model.vision:
        model.vision.dtype = dtype  # the tower has no master weights
    if not shard:
        prepare(model)
    lora.initialise(model, config.seed)
    return model


def _teacher(config: Config, device: torch.device, dtype: torch.dtype, shard: Shard) -> FrozenModel:
    name, tokenizer = str(config.objective.teacher), load_tokenizer(locate(config.model))
    if config.objective.teacher_is_remote:
        key = os.environ.get("STROP_TEACHER_API_KEY")
        server = RemoteTeacher(name, key, config.launch)
        return RemoteFrozenModel(partial(server.connect, tokenizer), server.logprobs, server.aclose)
    if load_tokenizer(locate(name, "objective.teacher")).get_vocab() != tokenizer.get_vocab():
        raise UsageError(
            f'The teacher "{name}" has another tokenizer than "{config.model}", so it cannot score that model\'s '
            "tokens. Choose a teacher of the same family."
        )
    return LocalFrozenModel(_frozen(config, name, device, dtype, shard))


def _frozen(
    config: Config, name: str, device: torch.device, dtype: torch.dtype, shard: Shard, quantize: str | None = None
) -> Model:
    folder, options = locate(name), config.processor_kwargs
    model = load_model(folder, device, dtype, shard, frozen=True, quantize=quantize, processor_kwargs=options)
    return model.requires_grad_(False)


def load_service(config: Config, shares_gpu: bool = False) -> "Service":
    """What `strop inference` serves."""
    from strop.server.service import Service  # a training run needs no web framework

    folder = locate(config.model)
    template = Template(load_tokenizer(folder), processor=load_processor(folder, config.processor_kwargs))
    engine = load_engine(config, template.tokenizer, config.lora.quantize, shares_gpu)
    return Service(config.model, engine, template, config.server.max_requests, config.launch.freeze_seconds)
