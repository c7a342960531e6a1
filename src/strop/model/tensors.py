"""The safetensors files of a Hugging Face folder, read and written a part at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

FILE_BYTES = 2**31
INDEX = "model.safetensors.index.json"


def map_tensors(folder: Path, names: set[str]) -> Iterator[tuple[str, Tensor]]:
    """Each of these tensors as a map of its file, which takes memory only as it is read. Copy what you keep."""
    index, missing = folder / INDEX, set(names)
    files = set(json.loads(index.read_text())["weight_map"].values()) if index.is_file() else {"model.safetensors"}
    for file in sorted(files):
        with safe_open(folder / file, framework="pt") as part:
            for name in missing.intersection(part.keys()):
                missing.remove(name)
                yield name, part.get_tensor(name)
    if missing:
        raise ValueError(f"its weights lack {min(missing)}")


def write_tensors(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> torch.dtype:
    """Write them as they come, holding one file's worth at most, and return their type."""
    held: dict[str, Tensor] = {}
    parts: list[list[str]] = []
    size = 0

    def flush() -> None:
        save_file(held, folder / f"{len(parts)}.partial", {"format": "pt"})
        parts.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and sum(other.nbytes for other in held.values()) + tensor.nbytes > FILE_BYTES:
            flush()
        held[name], size = tensor.contiguous().cpu(), size + tensor.nbytes
    flush()

    files: dict[str, str] = {}
    for number, names in enumerate(parts):  # a file's name holds their count, which is only now known
        file = "model.safetensors" if len(parts) == 1 else f"model-{number + 1:05d}-of-{len(parts):05d}.safetensors"
        (folder / f"{number}.partial").replace(folder / file)
        files |= dict.fromkeys(names, file)
    if len(parts) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": files}))
    return tensor.dtype
