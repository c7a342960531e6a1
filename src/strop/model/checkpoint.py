"""The trainer's part of a checkpoint: one safetensors file for each rank, with its shard of every tensor."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from strop.core.errors import UsageError
from strop.model.decoder import EMBEDDING, HEAD, Decoder
from strop.model.files import save_tensors, short_name
from strop.model.hub import CheckpointBase, checkpoint_files
from strop.model.model import VALUE_HEAD, Model, hf_name
from strop.model.peft_format import PeftAdapter, to_peft
from strop.model.shards import local_shard, rank_and_size
from strop.model.vision import TOWER_MODULES

STATE_FORMAT = 1
REMAINDER = "remainder"  # `remainder/<name>` is there if `weight/<name>` is in bfloat16


def with_remainder(weight: Tensor, remainder: Tensor | None) -> Tensor:
    """The float32 weight whose bits are those of a bfloat16 `weight`, plus an int16 `remainder`."""
    if remainder is None:
        return weight
    return weight.float().view(torch.int32).add_(remainder.to(weight.device)).view(torch.float32)


def write_state(folder: Path, state: Mapping[str, Tensor]) -> None:
    rank, ranks = rank_and_size(next(iter(state.values())))
    name = "trainer.safetensors" if ranks == 1 else f"trainer-{rank + 1:05d}-of-{ranks:05d}.safetensors"
    tensors = {label: local_shard(tensor) for label, tensor in state.items()}
    save_tensors(tensors, folder / name, {"format": str(STATE_FORMAT)})


def read_state(folder: Path) -> dict[str, list[Tensor]]:
    """Each tensor's shards, in rank order. They are memory-mapped, so only what is used is read."""
    pieces = defaultdict(list)
    for path in checkpoint_files(folder):
        with safe_open(path, framework="pt") as file:
            if (found := int((file.metadata() or {}).get("format", 1))) > STATE_FORMAT:
                raise UsageError(f"{path} has format {found}, from a newer strop. Upgrade strop to resume it.")
            for label in file.keys():  # noqa: SIM118 (it is not a dict)
                pieces[label].append(file.get_tensor(label))
    if not pieces:
        raise ValueError("the trainer finds none of its files there, and every role must see the same output_dir")
    return pieces


def upgraded(state: dict[str, list[Tensor]], model: Model) -> dict[str, list[Tensor]]:
    """Convert a checkpoint of release 0.1.0, which kept vision towers and tied an LM head that had its own weights.

    It also ran more families through `transformers`, whose parameters' names have a prefix.
    """
    if isinstance(model, Decoder):
        state = _with_decoder_names(state, model)
    state = _with_current_value_head(state, model)
    towers = tuple(f"{name}." for name in model.dropped)
    state = {label: pieces for label, pieces in state.items() if not label.partition("/")[2].startswith(towers)}
    if model.untied and f"weight/{EMBEDDING}" in state and f"weight/{HEAD}" not in state:
        state |= {label.replace(EMBEDDING, HEAD): pieces for label, pieces in state.items()}
    return state


def _with_decoder_names(state: dict[str, list[Tensor]], model: Decoder) -> dict[str, list[Tensor]]:
    """Rename the parameters of a model that ran through `transformers`, and leave out those of its vision tower."""
    names = {short_name(hf_name(name)): name for name, _ in model.named_parameters()}
    renamed = {}
    for label, pieces in state.items():
        key, name = label.split("/", 1)
        if name.startswith("wrapped."):
            if model.text_model != "model" and not hf_name(name).startswith((model.text_model, HEAD)):
                continue
            name = names.get(short_name(hf_name(name)), name)
        renamed[f"{key}/{name}"] = pieces
    return renamed


def _with_current_value_head(state: dict[str, list[Tensor]], model: Model) -> dict[str, list[Tensor]]:
    """In release 0.1.0, a hybrid model's value head read the logits. No head on the hidden state is equivalent."""
    size = sum(map(len, state.get(f"weight/{VALUE_HEAD}", ())))
    if model.value_head is None or size != model.vocabulary_size or size == len(model.value_head):
        return state
    logging.getLogger("strop").warning(
        "This checkpoint's value head read the model's logits. It now reads the hidden state, so it starts again."
    )
    stale = {label: pieces[0] for label, pieces in state.items() if label.endswith(f"/{VALUE_HEAD}")}
    return state | {label: [torch.zeros(model.value_head.shape if old.ndim else ())] for label, old in stale.items()}


class TrainedWeights(Mapping[str, Tensor]):
    """The weights in the result of `read_state`, by parameter name. Shards are joined only when a tensor is read."""

    def __init__(self, state: Mapping[str, list[Tensor]]) -> None:
        weights = {label.removeprefix("weight/"): each for label, each in state.items() if label.startswith("weight/")}
        self._shards = {name: shards for name, shards in weights.items() if name != VALUE_HEAD}
        self._state = state

    def __getitem__(self, name: str) -> Tensor:
        first, *others = self._shards[name]
        if remainders := self._state.get(f"{REMAINDER}/{name}"):  # a sharded trainer has none
            return with_remainder(first, remainders[0])
        return torch.cat([first, *others]) if others and first.ndim else first

    def __iter__(self) -> Iterator[str]:
        return iter(self._shards)

    def __len__(self) -> int:
        return len(self._shards)


def read_weights_of(folder: Path) -> dict[str, list[Tensor]]:
    """`read_state`, after checking that no rank's file is missing."""
    listed = json.loads((folder / "state.json").read_text())["files"]
    if missing := [name for name in listed if not (folder / name).is_file()]:
        raise ValueError(f"{missing[0]} is missing")
    return read_state(folder)


class CheckpointAdapter(PeftAdapter):
    """A checkpoint, merged into its base model as that loads: a LoRA adapter, or else a new value for every weight."""

    def __init__(self, folder: Path) -> None:
        base, self._trained = CheckpointBase.read(folder), TrainedWeights(read_weights_of(folder))
        base.check_unchanged(folder)
        self._names = {} if base.lora else {short_name(hf_name(name)): name for name in self._trained}
        # Release 0.1.0 saved a vision tower too, though text did not train it.
        self._unread = {key for key in self._names if not key.startswith(TOWER_MODULES)}
        self.quantize = (base.lora or {}).get("quantize")
        adapter = to_peft(self._trained) if base.lora else {}
        super().__init__(folder, {"lora_alpha": base.lora["alpha"]} if base.lora else {}, adapter)

    def merge(self, name: str, weight: Tensor, *, transposed: bool = False) -> Tensor:
        key = short_name(name)
        if key not in self._names:  # an LM head that is tied to the embedding is stored only as that
            outer = (other for other in self._names if weight.ndim == 2 and not re.search(r"\.\d+\.", key + other))
            key = next((other for other in outer if self._trained[self._names[other]].shape == weight.shape), key)
        if key not in self._names:
            return super().merge(name, weight, transposed=transposed)
        self._unread.discard(key)
        if (trained := self._trained[self._names[key]]).shape != weight.shape:
            raise ValueError(f"its {key} has the shape {list(trained.shape)}, and the base has {list(weight.shape)}")
        return trained.clone()  # the run may delete the file

    def unused(self) -> Collection[str]:
        return [*self._unread, *super().unused()]
