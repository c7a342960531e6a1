"""Where an evaluation's files go, and what may be resumed there."""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from strop.core.errors import UsageError
from strop.core.paths import user_path
from strop.core.sampler import derive_seed
from strop.run.config import differences, stored, to_toml
from strop.run.directory import claim
from strop.run.files import write_text, writing
from strop.run.settings import Config

log = logging.getLogger("strop")

NESTED = "evals"
ORIGIN = "origin.json"
ORIGIN_FORMAT = 1


@contextmanager
def evaluation_directory(config: Config, labels: Iterable[str]) -> Iterator[Path]:
    """Hold `output_dir`, or a folder of this evaluation's own inside it if it belongs to something else."""
    origin = _origin(config)
    if config.output_dir is None:
        path = Path("runs", NESTED, _folder_name(origin, "+".join(labels)))
    else:
        path = user_path(config.output_dir)
        owner = _json(path / "run.json").get("command")
        if owner not in (None, "eval") or (owner and config.eval.traces and "traces" not in _json(path / ORIGIN)):
            log.info("%s holds the output of `strop %s`, which is left as it is.", path, owner)
            _point_to_trained_model(config, path / "model")
            path = path / NESTED / _folder_name(origin)
    with claim(path, "eval"):
        if not config.eval.traces:
            _check_origin(path, origin)
        (path / "results.json").unlink(missing_ok=True)  # it is there only while it describes the traces
        write_text(path / ORIGIN, json.dumps(origin, indent=2) + "\n")
        write_text(path / "config.toml", to_toml(config))
        with writing(path / "traces"):
            (path / "traces").mkdir(exist_ok=True)
        yield path


def make_way(path: Path) -> None:
    """If `path` holds an evaluation, move that to where it would be had a training run been there first."""
    if _json(path / "run.json").get("command") != "eval":
        return
    with claim(path, "eval"), writing(path):
        home = path / NESTED / _folder_name(_json(path / ORIGIN))
        home.mkdir(parents=True, exist_ok=True)
        for name in ("results.json", "traces", "tokenizer", "config.toml", ORIGIN, "run.json"):
            with suppress(FileNotFoundError):
                (path / name).rename(home / name)
    log.info("The evaluation that was in %s is now in %s.", path, home)


def _origin(config: Config) -> dict[str, Any]:
    """Everything that decides what is sampled. Traces of different origins must not be mixed."""
    values = stored(config)
    envs = [{key: value for key, value in env.items() if key != "weight"} for env in values["env"]]
    if config.eval.traces:
        return {"format": ORIGIN_FORMAT, "traces": config.eval.traces, "env": envs}
    source = (
        {"inference": {"urls": sorted(config.inference.urls)}}
        if config.inference.urls
        else {"dtype": config.dtype, "model_files": _fingerprint(user_path(config.model))}
    )
    rollout = {key: values["rollout"][key] for key in ("max_tokens", "temperature", "top_p", "top_k", "min_p")}
    shared = {"format": ORIGIN_FORMAT, "model": config.model, "seed": config.seed, "env": envs, "rollout": rollout}
    return shared | source


def _fingerprint(folder: Path) -> str:
    """It changes when further training replaces the weights in a folder."""
    files = sorted(folder.glob("*.safetensors")) if os.path.isdir(folder) else []  # noqa: PTH112 (any name will do)
    return f"{derive_seed(*(f'{file.name} {file.stat().st_mtime_ns}' for file in files if file.exists())):016x}"


def _check_origin(path: Path, origin: dict[str, Any]) -> None:
    changes = differences(_json(path / ORIGIN), origin)
    if changes and any(file.stat().st_size for file in path.glob("traces/*.jsonl")):
        raise UsageError(
            f"{path} holds an evaluation with other settings:\n  "
            + "\n  ".join(changes.values())
            + f"\nSet another output_dir to sample anew, or add eval.traces={path} to score its traces again."
        )


def _point_to_trained_model(config: Config, trained: Path) -> None:
    if not config.eval.traces and trained.is_dir() and trained.resolve() != user_path(config.model).resolve():
        log.warning("This evaluates %s. For the model that was trained, add model=%s", config.model, trained)


def _folder_name(origin: dict[str, Any], prefix: str = "") -> str:
    subject = Path(origin["model"]).name if "model" in origin else "rescored"
    readable = re.sub(r"[^\w+.-]", "-", f"{prefix}-{subject}").strip("-.")[:80]
    return f"{readable}-{derive_seed(json.dumps(origin, sort_keys=True)) % 16**8:08x}"


def _json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one. `claim` reports what is wrong with the directory."""
    with suppress(OSError, ValueError):
        if isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}
