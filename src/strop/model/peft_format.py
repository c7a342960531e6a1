"""Write and read LoRA adapters in PEFT's format."""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from strop.model.files import read_tensors, save_tensors, short_name
from strop.model.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_file, hub_origin, read_json
from strop.model.lora import adapted_layers, is_transposed
from strop.model.model import Model, hf_name

_PEFT_PREFIX = "base_model.model."
# PEFT wraps the experts' module once for each of its parameters, and names the adapters by those wrappers.
_EXPERT_WRAPPERS = {"experts.gate_up_proj": "experts.base_layer", "experts.down_proj": "experts"}


def write_adapter(folder: Path, model: Model, adapter: Mapping[str, Tensor]) -> None:
    """`adapter` is named as in `named_parameters`."""
    assert model.lora is not None
    layers = adapted_layers(model)
    base, commit = hub_origin(model.origin.folder) or (str(model.origin.folder), None)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": commit,
        "r": model.lora.rank,
        "lora_alpha": model.lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": [model.full_hf_name(name) for name, layer in layers.items() if layer.weight.ndim == 2],
        "fan_in_fan_out": any(map(is_transposed, layers.values())),
        "inference_mode": True,
    }
    if any(layer.weight.ndim == 3 for layer in layers.values()):
        config["target_parameters"] = list(_EXPERT_WRAPPERS)
    folder.mkdir(exist_ok=True)
    tensors = to_peft({model.full_hf_name(name): tensor for name, tensor in adapter.items()})
    tensors = {name: each.contiguous().cpu() for name, each in tensors.items()}
    save_tensors(tensors, folder / ADAPTER_WEIGHTS[0], {"format": "pt"})
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))


def to_peft(adapter: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """PEFT's names and layout. For experts, that is [experts × rank, in] for A, and [out, rank × experts] for B."""
    tensors = {}
    for name, tensor in adapter.items():
        if tensor.ndim == 3:
            tensor = tensor.flatten(0, 1) if name.endswith("A") else tensor.permute(1, 2, 0).flatten(1)
            for parameter, wrapper in _EXPERT_WRAPPERS.items():
                name = name.replace(parameter, wrapper)
        tensors[f"{_PEFT_PREFIX}{hf_name(name)}.weight"] = tensor
    return tensors


def _by_layer(name: str) -> str:
    """A name in an adapter's file, with the layer that it adapts in place of PEFT's wrapper."""
    for parameter, wrapper in _EXPERT_WRAPPERS.items():
        name = name.replace(f".{wrapper}.lora_", f".{parameter}.lora_")
    return name.removeprefix(_PEFT_PREFIX).replace(".base_layer.", ".")


# With these PEFT options, an adapter cannot be merged as W + scale * B @ A.
UNSUPPORTED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("monteclora_config", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
# Other initialisations (PiSSA, OLoRA, CorDA, LoftQ and so on) subtract the initial adapter from the base's weights.
PLAIN_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


class PeftAdapter:
    """A LoRA or DoRA adapter read from disk. `tensors` holds, by `short_name`, those not merged yet."""

    quantize: str | None = None
    """How its base was quantised in training. PEFT's format does not say."""

    def __init__(
        self, folder: Path, config: dict[str, Any] | None = None, stored: Mapping[str, Tensor] | None = None
    ) -> None:
        self.folder = folder
        self.config = _checked_config(read_json(folder / ADAPTER_CONFIG)) if config is None else config
        stored = read_tensors([adapter_file(folder)]) if stored is None else stored
        self.tensors = {short_name(_by_layer(name)): tensor for name, tensor in stored.items()}
        self._peft_names = {short_name(_by_layer(name)): name for name in stored}

    def scale(self, rank: int, module: str = "") -> float:
        patterns = self.config.get("alpha_pattern") or {}
        matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(matching, self.config["lora_alpha"]) / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def merge(self, name: str, weight: Tensor, *, transposed: bool = False) -> Tensor:
        """The parameter `name` after merging, or `weight` itself if not adapted. `transposed` means [in, out]."""
        key, shape = short_name(name), weight.shape
        if key in self.tensors:  # a full replacement, as with modules_to_save
            weight = self._take(key, shape).to(torch.float32, copy=True)
        module = key.removesuffix(".weight")
        down, up = f"{module}.lora_A.weight", f"{module}.lora_B.weight"
        if embedding := f"{module}.lora_embedding_A" in self.tensors:
            down, up, transposed = f"{module}.lora_embedding_A", f"{module}.lora_embedding_B", True
        if down not in self.tensors or weight.ndim not in (2, 3):
            return weight
        matrix = (weight.T if transposed else weight).float()
        rank = len(self.tensors[down]) // math.prod(matrix.shape[:-2])
        first, second = self.take_factors(down, up, matrix.shape, rank)
        scale = self.scale(rank, _by_layer(self._peft_names[down]).rpartition(".lora_")[0])
        matrix = matrix + second.float() @ first.float() * scale
        if self.config.get("use_dora"):
            if embedding:
                raise ValueError(f"use_dora is not supported for an embedding, as in the adapter in {self.folder}")
            magnitude = self._take(f"{module}.lora_magnitude_vector", (len(matrix),)).float()
            matrix = matrix * (magnitude / matrix.norm(dim=1))[:, None]
        return matrix.T.contiguous() if transposed else matrix

    def take_factors(self, down: str, up: str, shape: Sequence[int], rank: int) -> tuple[Tensor, Tensor]:
        """A and B for a weight of the shape [out, in], or [experts, out, in]."""
        *experts, outputs, inputs = shape
        size = rank * math.prod(experts)
        first, second = self._take(down, (size, inputs)), self._take(up, (outputs, size))
        if not experts:
            return first, second
        return first.unflatten(0, (-1, rank)), second.unflatten(1, (rank, -1)).permute(2, 0, 1).contiguous()

    def unused(self) -> Collection[str]:
        """The unmerged tensors that would have an effect. Training on text leaves a vision tower's lora_B at zero."""
        zero = [key for key, tensor in self.tensors.items() if key.endswith(".lora_B.weight") and not tensor.any()]
        idle = tuple(key.removesuffix("B.weight") for key in zero)
        return [key for key in self.tensors if not key.startswith(idle)]

    def _take(self, key: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self.tensors.pop(key, None)
        if tensor is None or tensor.shape != shape or not tensor.float().isfinite().all():
            raise ValueError(f"to fit the base model, the adapter needs a finite {key} of the shape {list(shape)}")
        return tensor


def _checked_config(config: dict[str, Any]) -> dict[str, Any]:
    match config:
        case {"peft_type": "LORA", "r": int(rank), "lora_alpha": int(alpha) | float(alpha)} if (
            0 < rank < 2**31 and abs(alpha) < 2**31
        ):
            if option := next(filter(config.get, UNSUPPORTED), None):
                raise ValueError(f"an adapter with {option} is not supported; merge it with PEFT's merge_and_unload")
            targets = {str(name).rpartition(".")[2] for name in config.get("target_parameters") or ()}
            if targets and targets != {"gate_up_proj", "down_proj"}:
                raise ValueError(
                    "target_parameters is supported only for the experts' gate_up_proj and down_proj together; "
                    "merge the adapter with PEFT's merge_and_unload"
                )
            if (method := str(config.get("init_lora_weights", True))).lower() not in PLAIN_INITIALISATIONS:
                raise ValueError(
                    f'the adapter has init_lora_weights = "{method}", which also changes the base model; '
                    "merge it with PEFT's merge_and_unload, or convert it to plain LoRA"
                )
            return config
        case {"peft_type": str(kind)} if kind != "LORA":
            raise ValueError(f'the adapter has "peft_type": "{kind}", and only "LORA" is supported; merge it with PEFT')
    raise ValueError(f'{ADAPTER_CONFIG} needs "peft_type": "LORA", a positive "r" and a "lora_alpha"')
