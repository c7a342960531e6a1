"""Read and write the files of a Hugging Face model folder."""

import json
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from strop.model.hub import INDEX, OPTIONAL_FILES, base_and_adapters, weight_files

SINGLE_FILE_BYTES, SHARD_BYTES = 2**31, 2**29  # a larger model is written in small shards, which take less memory
COMPACT_FILE_BYTES = 2**30  # for an optimizer without float32 weights, whose export must first copy a file's weights
MAPPED_BYTES = 2**28


def short_name(name: str, prefix: str = "model") -> str:
    """Strip the prefixes that depend on which class saved the tensor. `prefix` is the model's `base_model_prefix`."""
    return re.sub(rf"^((base_model|model|language_model|text_model|transformer|{prefix})\.)+", "", name)


def read_tensors(files: Iterable[Path]) -> dict[str, Tensor]:
    """The tensors are memory-mapped, so they take memory only when read. Copy any that you keep."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        if file.suffix == ".safetensors":
            with safe_open(file, framework="pt") as part:
                tensors |= {name: part.get_tensor(name) for name in part.keys()}  # noqa: SIM118 (it is not a dict)
        else:
            tensors |= _unpickle(file)
    return tensors


class TensorFiles(Mapping[str, Tensor]):
    """As `read_tensors`, for a caller that copies one tensor after another.

    Mapped pages that were read count towards a process's memory, so a file is mapped anew after every `MAPPED_BYTES`.
    """

    def __init__(self, files: Iterable[Path]) -> None:
        self._files: dict[str, Path] = {}
        self._unpickled: dict[str, Tensor] = {}
        for file in files:
            if file.suffix == ".safetensors":
                with safe_open(file, framework="pt") as part:
                    self._files |= dict.fromkeys(part.keys(), file)
            else:
                self._unpickled |= _unpickle(file)
        self._open: dict[Path, Any] = {}
        self._bytes = 0

    def __getitem__(self, name: str) -> Tensor:
        if name in self._unpickled:
            return self._unpickled[name]
        if self._bytes > MAPPED_BYTES:
            self._open, self._bytes = {}, 0
        if (file := self._files[name]) not in self._open:
            self._open[file] = safe_open(file, framework="pt")
        tensor = self._open[file].get_tensor(name)
        self._bytes += tensor.nbytes
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._files | self._unpickled)

    def __len__(self) -> int:
        return len(self._files | self._unpickled)


def _unpickle(file: Path) -> dict[str, Tensor]:
    with suppress(pickle.UnpicklingError, EOFError, RuntimeError):
        found = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        if isinstance(found, dict) and all(isinstance(each, Tensor) for each in found.values()):
            return found
    raise ValueError(f"{file.name} is damaged, or holds more than a state dict of tensors")


def save_tensors(tensors: dict[str, Tensor], file: Path, metadata: dict[str, str]) -> None:
    """`save_file`, but the file's mode follows the umask. safetensors itself sets 0600."""
    file.touch()
    mode = file.stat().st_mode
    save_file(tensors, file, metadata)
    with suppress(OSError):  # some mounts have no modes
        file.chmod(mode)


def fits_one_file(model_bytes: float, compact: bool) -> bool:
    """Whether an export is one file. `compact` is for a fully trained model that has no float32 master weights."""
    return model_bytes <= (COMPACT_FILE_BYTES if compact else SINGLE_FILE_BYTES)


def write_tensors(folder: Path, tensors: Iterable[tuple[str, Tensor]], one_file: bool) -> None:
    """Stream the tensors into safetensors files, holding at most one file in memory."""
    limit = SINGLE_FILE_BYTES if one_file else SHARD_BYTES
    held: dict[str, Tensor] = {}
    parts: list[list[str]] = []
    size = 0

    def flush() -> None:
        save_tensors(held, folder / f"{len(parts)}.partial", {"format": "pt"})
        parts.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and sum(other.nbytes for other in held.values()) + tensor.nbytes > limit:
            flush()
        held[name], size = tensor.contiguous().cpu(), size + tensor.nbytes
    flush()

    files: dict[str, str] = {}
    for number, names in enumerate(parts):  # the names include the number of shards, which is only now known
        file = "model.safetensors" if len(parts) == 1 else f"model-{number + 1:05d}-of-{len(parts):05d}.safetensors"
        (folder / f"{number}.partial").replace(folder / file)
        files |= dict.fromkeys(names, file)
    if len(parts) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": files}))


# An export copies only these. Other files would be stale: GGUF files, an old adapter, a trainer's state.
TOKENIZER_FILES = (
    *("tokenizer.*", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json", "tekken.json"),
    *("vocab.*", "merges.txt", "*.model", "*.tiktoken", "normalizer.json", "bpe.codes", "emoji.json"),
    *("*.jinja", "additional_chat_templates/*.jinja"),
)
MODEL_FILES = ("config.json", "generation_config.json", "*processor_config.json", "chat_template.json", *OPTIONAL_FILES)


@dataclass(frozen=True)
class Origin:
    """The files that a model was loaded from, kept for export because the folder may be replaced during a run."""

    folder: Path
    files: dict[str, bytes]
    tensors: Mapping[str, Tensor]  # memory-mapped

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a copy of the model must not read every tensor


def read_origin(folder: Path) -> Origin:
    base, adapters = base_and_adapters(folder)
    files: dict[str, Path] = {}
    for each in (base, *adapters):
        files |= {name: each / name for name in _matching(each, MODEL_FILES) - _matching(each, TOKENIZER_FILES)}
    files["config.json"] = base / "config.json"
    source = tokenizer_folder(folder)
    files |= {name: source / name for name in _matching(source, TOKENIZER_FILES)}
    contents = {name: file.read_bytes() for name, file in files.items()}
    return Origin(folder.absolute(), contents, read_tensors(weight_files(base)))


def tokenizer_folder(folder: Path) -> Path:
    """An adapter uses the tokenizer that was saved with it, or else that of its base model."""
    base, adapters = base_and_adapters(folder)
    return next((each for each in reversed(adapters) if _matching(each, ("tokenizer.*", "vocab.*"))), base)


def _matching(folder: Path, patterns: tuple[str, ...]) -> set[str]:
    return {str(file.relative_to(folder)) for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
