"""Export a trained model as a copy of its original files, changed only where training changed them.

`save_pretrained` would write the installed transformers' layout, which older releases and other programs misread.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from strop.model import lora
from strop.model.files import fits_one_file, short_name, write_tensors
from strop.model.model import VALUE_HEAD, Model, StoredWeights, hf_name
from strop.model.peft_format import write_adapter
from strop.model.quantization import quantized_weights
from strop.model.shards import all_gather, rank_and_size
from strop.storage.files import writing
from strop.storage.paths import staged


def export_model(
    folder: str,
    model: Model,
    masters: Mapping[str, Tensor],
    dtype: torch.dtype = torch.float32,
    *,
    merge: bool = True,
    compact: bool = False,
) -> None:
    """Every rank must call this, and rank 0 writes. Without `merge`, only a LoRA model's adapter is written.

    `compact` is as in `fits_one_file`.
    """
    quantized = quantized_weights(model)

    def trained(name: str, parameter: Tensor) -> Tensor:
        if name in quantized:  # the adapter was trained on these weights, not on the originals
            return quantized[name].dequantize(torch.float32)
        return parameter if model.lora else masters.get(name, parameter).detach().to(model.dtype_of(name, dtype))

    tensors: Iterable[tuple[str, Tensor]] = (
        (name, all_gather(trained(name, each)))
        for name, each in model.named_parameters()
        if name != VALUE_HEAD and not lora.is_adapter(name) and (merge or not model.lora)
    )
    adapter = {name: all_gather(masters[name]) for name in masters if lora.is_adapter(name)}
    try:
        if rank_and_size(next(iter(masters.values())))[0] == 0:
            with writing(folder), staged(folder) as local:
                if not adapter:
                    export(local, model, tensors, dtype, compact)
                elif not merge:
                    write_adapter(local, model, adapter)
                else:
                    write_adapter(local / "adapter", model, adapter)
                    merged = lora.merged(model, _unrounded(model, tensors), adapter)
                    export(local, model, ((name, each.to(model.dtype_of(name, dtype))) for name, each in merged), dtype)
    finally:
        for _ in tensors:  # all-gather is collective, so every rank must finish it, even after a failed write
            pass


def export(
    folder: Path,
    model: Model,
    tensors: Iterable[tuple[str, Tensor]],
    dtype: torch.dtype = torch.float32,
    compact: bool = False,
) -> None:
    """`tensors` are named as in `named_parameters`. `dtype` is recorded in config.json."""
    size = sum(each.numel() for name, each in model.named_parameters() if not lora.is_adapter(name)) * dtype.itemsize
    write_tensors(folder, _under_original_names(model, tensors), fits_one_file(size, compact))
    for name, content in model.origin.files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(_config(content, model, dtype) if name == "config.json" else content)


def _unrounded(model: Model, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Replace each frozen weight by its original, if that was not loaded, or was only rounded to the compute dtype."""
    originals = StoredWeights(model, model.origin.tensors)
    for name, tensor in tensors:
        if tensor.is_meta:
            tensor = originals[name]
        elif tensor.dtype is not torch.float32:
            with suppress(ValueError):  # `transformers` has renamed or reshaped it
                if originals.pieces(name)[0].dtype is not tensor.dtype:
                    original = originals[name]
                    tensor = original if torch.equal(original.to(tensor.dtype), tensor.cpu()) else tensor
        yield name, tensor.cpu()


def _under_original_names(model: Model, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The trained tensors, followed by the original tensors that were not loaded, such as a vision tower's."""
    remaining = dict.fromkeys(model.origin.tensors)
    originals = {short_name(name, model.prefix): name for name in remaining}
    for aliases, tensor in model.checkpoint_layout(tensors):
        found = (name if name in remaining else originals.get(short_name(name, model.prefix)) for name in aliases)
        for index, name in enumerate([name for name in found if name] or aliases[:1]):
            remaining.pop(name, None)
            yield name, tensor.clone() if index else tensor  # safetensors refuses tensors that share memory
    trained = {short_name(hf_name(name), model.prefix) for name, _ in model.named_parameters()}
    for name in remaining:
        if short_name(name, model.prefix) not in trained:  # skip the stale copy of a weight that was renamed
            yield name, model.origin.tensors[name].clone()


def _config(original: bytes, model: Model, dtype: torch.dtype) -> bytes:
    config, name = json.loads(original), str(dtype).removeprefix("torch.")
    if not (config.get("dtype") or config.get("torch_dtype")):
        config["torch_dtype"] = name  # every release of transformers reads this key
    _set_dtype(config, name)
    config.pop("transformers_weights", None)  # it names the original's weight file
    for table in (config, config.get("text_config") or {}):
        if table.get("quantization_config"):
            del table["quantization_config"]
        if model.untied:
            table["tie_word_embeddings"] = False
    return original if config == json.loads(original) else (json.dumps(config, indent=2) + "\n").encode()


def _set_dtype(config: dict[str, Any], name: str) -> None:
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and value:
            config[key] = name
        elif isinstance(value, dict):
            _set_dtype(value, name)
