"""Keep what this release writes, for all later ones to read: `python -m tests.compatibility.release`."""

import json
import os
import shutil
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import strop
from tests.runs import ENV_FILE
from tests.tiny import save_tiny
from tests.tiny_vision import noise, save_tiny_vision

RELEASES = Path(__file__).with_name("releases")
SMALLEST = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 2}
SHARED = {"model": "base", "device": "cpu", "dtype": "float32", "env": [{"name": "letters.py:load"}]}
TRAINING = {**SHARED, "steps": 3, "optimizer": {"lr": 0.02}, "checkpoint": {"keep": 1}, "eval": {"tasks": 2}}
ROLLOUT = {"groups_per_step": 2, "group_size": 3, "max_tokens": 8}


def date_the_weights():
    """An evaluation knows a model by the time of its files, which git does not keep."""
    os.utime("base/model.safetensors", (1e9, 1e9))


def write():
    save_tiny(Path("base"), **SMALLEST)
    date_the_weights()
    Path("letters.py").write_text(ENV_FILE.lstrip())
    pairs = [{"prompt": f"Task {n}", "completion": "letters"} for n in range(10)]
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    strop.rl({**TRAINING, "output_dir": "rl", "rollout": ROLLOUT})
    strop.sft({**TRAINING, "output_dir": "sft", "data": {"path": "pairs.jsonl", "examples_per_step": 2}})
    strop.evaluate({**SHARED, "output_dir": "eval", "rollout": ROLLOUT, "eval": {"tasks": 2, "samples": 2}})
    save_tiny_vision(Path("vision"), **SMALLEST)
    for number in range(4):
        noise(number, (8, 8)).save(f"{number}.png")
    Path("pictures.csv").write_text("image,question\n" + "".join(f"{number}.png,What?\n" for number in range(4)))
    Path("length.py").write_text("def length(trace):\n    return len(trace.reply.encode())\n")
    env = {"name": "dataset", "path": "pictures.csv", "rewards": {"length.py:length": 1}}
    images = {"model": "vision", "env": [env], "processor_kwargs": {"do_image_splitting": False}, "lora": {"rank": 2}}
    strop.rl({**TRAINING, **images, "output_dir": "images", "rollout": ROLLOUT})
    for lock in list(Path().rglob(".lock")):
        lock.unlink()


if __name__ == "__main__":
    # A checkpoint records where its base model was, and the tests must not find the model there.
    with TemporaryDirectory() as folder, chdir(folder):
        write()
        shutil.copytree(folder, RELEASES / version("strop"))  # this refuses to replace what a release wrote
