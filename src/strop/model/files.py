"""Load a model and its tokenizer from a folder or the hub, and export them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase

from strop.core.errors import UsageError
from strop.model import decoder
from strop.model.model import Model

transformers.logging.disable_progress_bar()  # they would break into the run's own display


def locate(name: str) -> Path:
    """The folder that holds the model, downloaded first if `name` is a hub id."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise UsageError(f'model = "{name}": there is no such folder.')
        patterns = ["*.json", "model*.safetensors", "*.txt", "*.model", "*.jinja"]
        try:
            folder = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
        except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
            raise UsageError(
                f'model = "{name}" is not a folder, and could not be fetched from the Hugging Face hub '
                f"({_first_line(error)}). Check the name and the network; a gated model needs `hf auth login`."
            ) from error
    if not (folder / "config.json").is_file():
        raise UsageError(f'model = "{name}" has no config.json, so it is not a model in Hugging Face format.')
    return folder


def load_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    with _reading(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if not tokenizer.encode("a", add_special_tokens=False):  # without its files, a tokenizer loads empty
            raise ValueError("it has no tokenizer files")
        return tokenizer


def load_model(folder: Path, device: torch.device, dtype: torch.dtype = torch.float32) -> Model:
    """Our decoder if it covers the architecture, and else the model from `transformers`."""
    with _reading(folder):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise ValueError("it is quantised; use the model that it was made from")
        model: Model
        if decoder.covers(config):
            model = decoder.Decoder(config)
            model.load_state_dict(_read_tensors(folder, set(model.state_dict()), device, dtype), assign=True)
        else:
            model = _load_general(folder)
            model.cast(dtype)
        if (folder / "generation_config.json").is_file():
            model.generation = GenerationConfig.from_pretrained(folder)
    return model.to(device)


def export(folder: Path, model: Model, tensors: Mapping[str, Tensor]) -> None:
    """Write a model that `transformers` loads unchanged."""
    model.save(folder, tensors)
    model.generation.to_json_file(folder / "generation_config.json")


def _load_general(folder: Path) -> Model:
    from strop.model.general import General  # importing the modelling code of `transformers` takes seconds

    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False, output_loading_info=True
    )
    wrapped, report = loaded
    if report["missing_keys"]:
        raise ValueError(f"its weights lack {min(report['missing_keys'])}")
    return General(wrapped)


def _read_tensors(folder: Path, names: set[str], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    index = folder / "model.safetensors.index.json"
    files = set(json.loads(index.read_text())["weight_map"].values()) if index.is_file() else {"model.safetensors"}
    tensors = {}
    for file in files:
        with safe_open(folder / file, framework="pt") as shard:
            for name in names.intersection(shard.keys()):
                tensors[name] = shard.get_tensor(name).to(device, dtype, copy=True)  # or it stays a map of the file
    if missing := names - set(tensors):
        raise ValueError(f"its weights lack {min(missing)}")
    return tensors


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"The model in {folder} cannot be loaded: {_first_line(error)}.") from error


def _first_line(error: Exception) -> str:
    return " ".join(str(error).strip().split("\n\n")[0].split())[:300].rstrip(".") or type(error).__name__
