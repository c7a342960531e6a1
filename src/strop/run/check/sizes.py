"""How large a model is, read without loading it, and how much memory is free."""

import math
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from strop.core.errors import UsageError
from strop.run.check.costs import Shape

CGROUP = Path("/sys/fs/cgroup")


def shape_of(folder: Path, dtype: torch.dtype) -> Shape:
    parameters = 0
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
        for file in folder.glob("model*.safetensors"):
            with safe_open(file, framework="numpy") as shard:
                parameters += sum(math.prod(shard.get_slice(name).get_shape()) for name in shard.keys())  # noqa: SIM118
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UsageError(f"The model in {folder} cannot be loaded: {error!s:.300}") from error

    def size(name: str, default: int) -> int:
        return value if isinstance(value := getattr(config, name, None), int) else default

    width, heads = size("hidden_size", 0), size("num_attention_heads", 1)
    key_width = size("num_key_value_heads", heads) * size("head_dim", width // heads)
    inner_width = size("num_experts_per_tok", 1) * size("moe_intermediate_size", size("intermediate_size", 4 * width))
    return Shape(parameters, size("num_hidden_layers", 1), width, inner_width, key_width, dtype.itemsize)


def free_bytes(device: torch.device) -> int:
    """What a run could have in place of this process."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    with suppress(OSError, ValueError):  # a container's limit, which is "max" where there is none
        free = min(free, int((CGROUP / "memory.max").read_text()))
    return free
