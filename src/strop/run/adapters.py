"""Read a LoRA adapter in PEFT's format, and check it against the model that it is for."""

import json
import math
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from strop.core.errors import UsageError
from strop.model.lora import CONFIG, WEIGHTS, adaptable, peft_name, widths
from strop.model.model import Model
from strop.transport.storage import fetched

# Options of PEFT's under which an adapter is more than scale * B @ A, though its tensors may not show it.
VARIANTS = ("use_dora", "use_qalora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens", "layer_replication")


def read_adapter(location: str, base: Model) -> tuple[dict[str, Tensor], float]:
    """Each adapted layer's `lora_A` and `lora_B`, under the name that `base` has for it, and their scale."""
    try:
        with fetched(location) as folder:
            rank, scale = _rank_and_scale(folder / CONFIG)
            return _checked(load_file(folder / WEIGHTS), base, rank), scale
    except (OSError, ValueError, RecursionError, SafetensorError) as error:
        reason = str(error).rstrip(".")
        raise UsageError(
            f"The adapter in {location} cannot be used: {reason:.300}. The old weights are still served."
        ) from error


def _rank_and_scale(file: Path) -> tuple[int, float]:
    match config := json.loads(file.read_bytes()):
        case {"peft_type": "LORA", "r": int(rank), "lora_alpha": int(alpha) | float(alpha)} if (
            0 < rank < 2**31 and abs(alpha) < 2**31
        ):
            if variant := next(filter(config.get, VARIANTS), None):
                raise ValueError(f"{variant} is not supported")
            return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    raise ValueError(f'{CONFIG} needs "peft_type": "LORA", a positive "r" and a "lora_alpha"')


def _checked(stored: dict[str, Tensor], base: Model, rank: int) -> dict[str, Tensor]:
    tensors = {}
    for owner, layer in adaptable(base).items():
        if peft_name(f"{owner}.lora_A") in stored:
            outputs, inputs = widths(layer)
            for name, shape in ((f"{owner}.lora_A", (rank, inputs)), (f"{owner}.lora_B", (outputs, rank))):
                tensor = stored.pop(peft_name(name), None)
                if tensor is None or tensor.shape != shape or not tensor.float().isfinite().all():
                    raise ValueError(f"{peft_name(name)} must be finite, and have the shape {list(shape)}")
                tensors[name] = tensor.clone()  # the file may be replaced
    if stored:
        raise ValueError(f"{min(stored)} does not adapt a linear layer in the model's blocks")
    if not tensors:
        raise ValueError("it adapts no layer")
    return tensors
