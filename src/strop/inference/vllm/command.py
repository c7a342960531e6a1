"""Build the command line and environment of a vLLM server for training, and run it."""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from strop.core.errors import RunError, UsageError
from strop.core.images import MAX_IMAGES
from strop.core.paths import user_path
from strop.inference.settings import InferenceSettings
from strop.ipc.process import Child
from strop.model.hub import split_revision

PLUGIN = Path(__file__).with_name("plugin")
GRACE_SECONDS = 3
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank accepts
SERVER_MODULE = "vllm.entrypoints.launchers.api_server.entry"  # `vllm serve` fails in builds with another package name
PARALLEL_OPTIONS = {"tensor-parallel-size": "-tp", "pipeline-parallel-size": "-pp", "data-parallel-size": "-dp"}


@dataclass(frozen=True)
class Command:
    arguments: list[str]
    environment: dict[str, str]


def serve_command(
    settings: InferenceSettings,
    model: str,
    *,
    host: str,
    port: int,
    api_key: str | None,
    dtype: str,
    on_cpu: bool,
    lora_rank: int = 0,
    versions: int = 1,
    folder: Path | None = None,
    tensor_parallel_size: int = 1,
    sleeps: bool = False,
    processor_kwargs: Mapping[str, Any] | None = None,
) -> Command:
    """`versions` is the number of LoRA adapter versions that requests in flight may be using at once.

    A `folder` is loaded in place of `model`, and served under that name. A server that `sleeps` frees its GPU memory on
    request.
    """
    program = find_program(settings.vllm.executable)
    name, revision = split_revision(model)
    arguments = [
        *program,
        str(folder or os.path.expanduser(name)),  # noqa: PTH111 (a hub id is not a path)
        f"--served-model-name={model}",
        f"--host={host}",
        f"--port={port}",
        f"--dtype={dtype}",
        f"--max-num-seqs={settings.max_sequences}",
        "--max-model-len=-1",  # the model's context length, or as much as fits the KV cache
        "--logprobs-mode=processed_logprobs",
        "--generation-config=vllm",  # not the model's, which may cap the length of replies
        "--enable-scale-out",  # for the route that takes token ids with images
        f"--limit-mm-per-prompt={json.dumps({'image': MAX_IMAGES})}",
        "--allowed-media-domains=none.invalid",  # with an empty list, vLLM fetches any URL that a client names
        "--middleware=strop_guard.Guard",
        "--disable-uvicorn-access-log",
    ]
    if revision:
        arguments += [f"--revision={revision}", f"--tokenizer-revision={revision}"]
    if processor_kwargs:
        arguments.append(f"--mm-processor-kwargs={json.dumps(processor_kwargs)}")
    if lora_rank:
        room = next(rank for rank in LORA_RANKS if rank >= lora_rank)
        arguments += ["--enable-lora", f"--max-lora-rank={room}", f"--max-loras={versions}"]
        arguments += [f"--max-cpu-loras={versions + 1}", "--enable-mixed-moe-lora-format"]
    elif settings.weight_transfer == "broadcast":
        if on_cpu:
            raise UsageError('vLLM supports weight broadcast only on GPUs. Set inference.weight_transfer = "files".')
        arguments.append('--weight-transfer-config={"backend": "nccl"}')
    if on_cpu:  # by default vLLM would take most of the memory, and compile for minutes
        arguments += [f"--kv-cache-memory-bytes={settings.cache_bytes}", "--enforce-eager"]
        arguments.append("--worker-cls=strop_cpu_worker.Worker")
    else:
        if tensor_parallel_size > 1:
            arguments.append(f"--tensor-parallel-size={tensor_parallel_size}")
        if sleeps:
            arguments.append("--enable-sleep-mode")
        if settings.vllm.gpu_memory_share:
            arguments.append(f"--gpu-memory-utilization={settings.vllm.gpu_memory_share}")
    arguments += _with_float32_logits(settings.vllm.args)
    return Command(arguments, _environment(Path(program[0]).parent, api_key))


def gpus_in(args: Sequence[str]) -> int | None:
    """How many GPUs the user's arguments make one server use, or None if they choose no parallelism."""
    sizes = [_take(args, name, short)[0] for name, short in PARALLEL_OPTIONS.items()]
    if not all(size.isdecimal() and int(size) for size in sizes if size is not None):
        raise UsageError("A parallel size in inference.vllm.args must be a whole number above 0.")
    return math.prod(int(size) for size in sizes if size) if any(sizes) else None


def _with_float32_logits(args: Sequence[str]) -> list[str]:
    """The user's arguments, with logits in float32 as in the trainer. vLLM reads only one --hf-overrides."""
    if any(each.startswith(("--hf-overrides.", "--hf_overrides.")) for each in args):
        return ["--hf-overrides.head_dtype=float32", *args]
    given, others = _take(args, "hf-overrides")
    try:
        overrides = {"head_dtype": "float32", **json.loads(given or "{}")}
    except (ValueError, TypeError):
        raise UsageError(f"--hf-overrides in inference.vllm.args is {given!r:.80}. Give a JSON object.") from None
    return [f"--hf-overrides={json.dumps(overrides)}", *others]


def _take(args: Sequence[str], name: str, *aliases: str) -> tuple[str | None, list[str]]:
    """The value of one of vLLM's options, and the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument(f"--{name}", f"--{name.replace('-', '_')}", *aliases, dest="value")
    try:
        found, others = parser.parse_known_args(args)
    except argparse.ArgumentError as error:
        raise UsageError(f"inference.vllm.args: {error}.") from None
    return found.value, others


def find_program(executable: str | None) -> list[str]:
    """The start of the command, up to the name of the model."""
    for name in [executable] if executable else [sys.executable, "vllm"]:
        path = shutil.which(str(user_path(name)))
        if path and not Path(path).name.startswith("python"):
            return [path, "serve"]
        if path and _has_vllm(path):
            return [path, "-m", SERVER_MODULE, "--model"]
    missing = f'inference.vllm.executable = "{executable}" has no vLLM' if executable else "vLLM is not installed"
    raise UsageError(
        f'{missing}. Run `pip install "vllm==0.32.*"`, best in an environment of its own, and set '
        "inference.vllm.executable to that environment's python."
    )


def _has_vllm(python: str) -> bool:
    check = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm'))"
    try:
        return subprocess.run([python, "-c", check], capture_output=True, timeout=60).returncode == 0
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"Cannot run {python}: {error}. Check inference.vllm.executable.") from None


def _environment(programs: Path, api_key: str | None) -> dict[str, str]:
    def first_on(variable: str, folder: Path) -> str:
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))

    return {
        "VLLM_NO_USAGE_STATS": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # the launcher divides the cores
        **os.environ,
        "VLLM_SERVER_DEV_MODE": "1",  # enables the weight sync routes
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_API_KEY": api_key or "",  # any user of the machine can read a command line
        "PATH": first_on("PATH", programs),  # vLLM compiles kernels with the tools installed beside it
        "PYTHONPATH": first_on("PYTHONPATH", PLUGIN),
    }


async def run_server(command: Command) -> NoReturn:
    """Run vLLM until cancelled. vLLM and all its subprocesses are killed on the way out."""
    try:
        server = Child(command.arguments, command.environment, stdout=2)
    except OSError as error:
        raise UsageError(f"Cannot run {command.arguments[0]}: {error}. Check inference.vllm.executable.") from None
    try:
        await server.exited()
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(GRACE_SECONDS)
        server.kill()
    raise RunError(f"vLLM {server.ending}. Its log is above; inference.vllm.args passes it further arguments.")
