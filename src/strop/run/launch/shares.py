"""Share out one machine's cores and GPUs."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from strop.core.cores import usable_cores
from strop.core.errors import UsageError
from strop.run.launch.handover import wired
from strop.run.settings import Config

SHARED_GPU_SHARE = 0.3  # vLLM would take nearly all, and training needs far more than sampling


@dataclass(frozen=True)
class Share:
    """`threads` are for all of a role's processes together. No `gpus` leaves them as they are."""

    threads: int
    gpus: Sequence[str] = ()

    def environment(self) -> dict[str, str]:
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(self.threads))
        return threads | ({"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {})


def share_out(cores: int, gpus: Sequence[str], *, ranks: int, servers: int, overlap: bool) -> tuple[Share, list[Share]]:
    """The shares of a trainer with `ranks` processes, which gets the first GPUs, and of each inference server.

    Threads that contend for a core are several times slower than fewer threads would be. So roles that `overlap`
    split the cores, while roles that take turns each get them all.
    """
    if 0 < len(gpus) < ranks:
        raise UsageError(f"trainer.processes = {ranks} needs a GPU for each process, and there are {len(gpus)}.")
    cores -= cores > 4  # one for the orchestrator, where it can be spared
    sampling = cores // 2 if overlap and ranks else cores
    training = cores - sampling if overlap and servers else cores
    free = gpus[ranks:] if len(gpus) >= ranks + servers else gpus[::-1]
    each = max(len(free) // max(servers, 1), 1)
    return Share(max(training, 1), gpus[:ranks]), [
        Share(max(sampling // servers, 1), free[index * each % max(len(free), 1) :][:each]) for index in range(servers)
    ]


def leaving_room(config: Config, trainer: Share, samplers: Sequence[Share]) -> Config:
    """The settings for these samplers, under which vLLM leaves room on a GPU that also trains."""
    if config.inference.vllm.gpu_memory_share or not any(set(share.gpus) & set(trainer.gpus) for share in samplers):
        return config
    vllm = config.inference.vllm.model_copy(update={"gpu_memory_share": SHARED_GPU_SHARE})
    return wired(config, {"inference": {"vllm": vllm}})


def available_cores() -> int:
    """OMP_NUM_THREADS if the user set it, and else the physical cores that this process and its container may use."""
    if (wanted := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(wanted):
        return int(wanted)
    return min(psutil.cpu_count(logical=False) or usable_cores(), usable_cores())


def available_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. Asking torch would take seconds."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    present = [str(index) for index, _ in enumerate(line for line in listing.splitlines() if line.startswith("GPU "))]
    named = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(present)).replace(" ", "").split(",")
    return [name for name in named if present and name not in ("", "-1")]
