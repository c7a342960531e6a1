"""`strop inference`: serve a model with the embedded engine or with vLLM, until a signal comes."""

import asyncio
import logging
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.types import ASGIApp

from strop.commands.colocation import check_weight_transfer, memory_share, sleeping_servers
from strop.commands.config import Config, Source
from strop.commands.launching import role_settings
from strop.core.concurrency import in_daemon_thread
from strop.core.garbage import gc_paused
from strop.core.interruption import run_interruptibly
from strop.inference.settings import InferenceSettings
from strop.inference.vllm.command import gpus_in, run_server, serve_command
from strop.inference.vllm.nccl import check_nccl
from strop.inference.vllm.sizing import ModelSize
from strop.ipc.addresses import host_and_port
from strop.ipc.listener import Listener
from strop.ipc.process import remove_at_death
from strop.launch.roles import Topology
from strop.model.hub import CheckpointBase, checkpoint_files, has_base, local_folder
from strop.run.display import showing

if TYPE_CHECKING:
    import torch

log = logging.getLogger("strop")


def serve(source: Source) -> None:
    config, topology = role_settings(source)
    check_weight_transfer(config, topology)
    server, inference = config.server.model_copy(update={"api_key": topology.key}), config.inference
    if topology.own_url:
        server = server.model_copy(update=dict(zip(("host", "port"), host_and_port(topology.own_url), strict=True)))
    config = config.model_copy(update={"server": server})
    with showing("request"):
        if inference.backend == "vllm":
            run_interruptibly(_serve_vllm(config, topology), announce=False)
            return
        _warn_of_idle_gpus(1, topology)
        with server.bind() as listening:
            with gc_paused():  # torch takes seconds to import, so checks come first
                from strop.commands.build import load_service
                from strop.server.app import build_app

            run_interruptibly(
                _serve(config, build_app(load_service(config, topology.shares_gpu), server), listening), announce=False
            )


async def _serve(config: Config, app: ASGIApp, listening: socket.socket) -> None:
    listener = Listener(app, listening)
    log.info("Serving %s at %s/v1. The routes are described at %s/docs.", config.model, listener.url, listener.url)
    try:
        await asyncio.shield(listener.task)
    finally:
        await listener.close()


async def _serve_vllm(config: Config, topology: Topology) -> None:
    from strop.model.device import choose_device, compute_dtype

    with config.server.bind() as reserved:  # for the same checks as our own server gets, and a port
        host, port = reserved.getsockname()[:2]
    device, settings, tensor_parallel_size = choose_device(config.device), config.inference, 1
    dtype = compute_dtype(device, config.dtype)  # as the trainer's, so that they agree
    if on_gpu := device.type == "cuda":
        settings, tensor_parallel_size = _fitted_to_gpus(config, topology, dtype.itemsize)
    with _merged(config.model, dtype) as folder:
        command = serve_command(
            settings,
            config.model,
            host=host,
            port=port,
            api_key=config.server.api_key,
            dtype=str(dtype).removeprefix("torch."),
            on_cpu=not on_gpu,
            lora_rank=config.lora.rank,
            versions=config.rollout.max_staleness + 1,
            folder=folder,
            tensor_parallel_size=tensor_parallel_size,
            sleeps=topology.own_url in sleeping_servers(config, topology),
            processor_kwargs=config.processor_kwargs,
        )
        if settings.weight_transfer == "broadcast" and not config.lora.rank:
            await asyncio.wrap_future(in_daemon_thread(partial(check_nccl, command)))
        log.info("Starting vLLM on %s, port %d.", host, port)
        await run_server(command)


def _fitted_to_gpus(config: Config, topology: Topology, itemsize: int) -> tuple[InferenceSettings, int]:
    """The settings with vLLM's share of the memory, and the tensor-parallel size, where the user has left them open.

    A server uses all the GPUs that a launcher gave it. One that the user started takes the fewest that hold the model.
    """
    import torch

    settings, gpu_bytes = config.inference, torch.cuda.get_device_properties(0).total_memory
    tensor_parallel_size = 1
    if not (gpus := gpus_in(settings.vllm.args)):
        size = ModelSize.of(config.model)
        wanted = topology.own_gpus or max(config.launch.gpus_per_server, size.gpus_needed(itemsize, gpu_bytes))
        gpus = tensor_parallel_size = size.tensor_parallel_size(min(wanted, torch.cuda.device_count()))
    _warn_of_idle_gpus(gpus, topology)
    if topology.shares_gpu and not settings.vllm.gpu_memory_share:
        share = memory_share(config, topology, gpus, itemsize, gpu_bytes)
        settings = settings.model_copy(update={"vllm": settings.vllm.model_copy(update={"gpu_memory_share": share})})
    return settings, tensor_parallel_size


def _warn_of_idle_gpus(used: int, topology: Topology) -> None:
    if used < topology.own_gpus:
        log.warning(
            "This server can use only %d of its %d GPUs. Change launch.inference_servers or launch.gpus_per_server.",
            used,
            topology.own_gpus,
        )


@contextmanager
def _merged(name: str, dtype: "torch.dtype") -> Iterator[Path | None]:
    """vLLM cannot load a checkpoint or an adapter as its model, so those are exported to a temporary folder."""
    if not has_base(source := local_folder(name)):
        yield None
        return
    import torch

    from strop.model.export import export
    from strop.model.loading import load_model
    from strop.run.model_folder import add_stop

    with tempfile.TemporaryDirectory(prefix="strop-model-") as folder:
        remove_at_death(Path(folder))
        model = load_model(source, torch.device("cpu"), dtype)
        export(Path(folder), model, ((key, each.detach()) for key, each in model.named_parameters()), dtype)
        if checkpoint_files(source) and (stop_id := CheckpointBase.read(source).stop_id) is not None:
            add_stop(Path(folder), stop_id)
        del model
        yield Path(folder)
