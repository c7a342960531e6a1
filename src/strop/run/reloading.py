"""Read a served model's next weights, and check them all before any is used."""

import json
import tempfile
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from strop.core.errors import UsageError
from strop.model.files import load_model
from strop.model.model import Model
from strop.model.tensors import INDEX
from strop.transport.storage import fetched


def read_weights(location: str, served: Model) -> dict[str, torch.Tensor]:
    """The tensors in a folder's safetensors files, under the names of the served model's parameters."""
    with fetched(location) as folder, tempfile.TemporaryDirectory() as name:
        # Beside the served configuration they are a model, and the usual loader knows how to rename and fuse them.
        staged = Path(name)
        try:
            _link_tensors(folder.resolve(), staged)
            served.config.save_pretrained(staged)
            model = load_model(staged, torch.device("cpu"), next(served.parameters()).dtype)
        except (UsageError, OSError, ValueError, LookupError, RuntimeError, SafetensorError) as error:
            reason = str(error).removeprefix(f"The model in {staged} cannot be loaded: ").rstrip(".")
            raise _refusal(location, reason) from error
    tensors = {name: parameter.data for name, parameter in model.named_parameters()}
    for name, parameter in served.named_parameters():
        if name not in tensors or tensors[name].shape != parameter.shape:
            raise _refusal(location, f"{name} does not have the shape {list(parameter.shape)}")
        if not tensors[name].isfinite().all():
            raise _refusal(location, f"{name} is not finite")
    return tensors


def _link_tensors(folder: Path, staged: Path) -> None:
    files = sorted(file for file in folder.glob("*.safetensors") if file.is_file())
    if (folder / INDEX).is_file():  # files of an earlier save may lie beside those that it lists
        listed = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
        files = [file for file in files if file.name in listed]
    if not files:
        raise ValueError("it is not a folder with safetensors files")
    places: dict[str, str] = {}
    for number, file in enumerate(files):
        (link := staged / f"{number}.safetensors").symlink_to(file)
        with safe_open(file, framework="pt") as shard:
            if twice := places.keys() & shard.keys():
                raise ValueError(f"{min(twice)} is in two of its files")
            places |= dict.fromkeys(shard.keys(), link.name)
    (staged / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def _refusal(location: str, reason: str) -> UsageError:
    return UsageError(f"The weights in {location} cannot be used: {reason}. The old weights are still served.")
