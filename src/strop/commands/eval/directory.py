"""An evaluation's output directory: where it goes, and whether the rollouts saved there can be resumed."""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from strop.commands.config import Config
from strop.commands.resume import changed_settings
from strop.core.errors import UsageError
from strop.core.paths import user_path
from strop.core.sampler import derive_seed
from strop.core.settings import differences, stored, to_toml
from strop.envs.env import Env
from strop.model.hub import model_identity
from strop.run.directory import TRACE_FILE, claim, refuse_taken, start_marker
from strop.run.inputs import changed_inputs, environment_digests
from strop.run.ownership import MARKER, OwnedFolder, read_marker, update_marker
from strop.storage.files import write_text, writing
from strop.storage.images import IMAGES, images_named_in

log = logging.getLogger("strop")

NESTED = "evals"
ORIGIN = "origin.json"
ORIGIN_FORMAT = 1
RESULTS = "results.json"
EARLIER = "earlier"
_EARLIER_FILE = re.compile(r"results-\d+\.json|replaced-traces\.jsonl")


@contextmanager
def evaluation_directory(config: Config, envs: Mapping[str, Env]) -> Iterator[Path]:
    """Lock and prepare `output_dir`, or a subfolder of its `evals/` if it holds the output of something else."""
    origin = _origin(config)
    if config.output_dir is None:
        path = user_path("runs") / NESTED / _folder_name(origin, "+".join(envs))
    else:
        path = user_path(config.output_dir)
        owner = _read_json(path / MARKER).get("command")
        if owner not in (None, "eval") or (owner and config.eval.traces and "traces" not in _read_json(path / ORIGIN)):
            log.info("%s holds the output of `strop %s`, which is left as it is.", path, owner)
            _warn_if_not_trained_model(config, path / "model")
            path = path / NESTED / _folder_name(origin)
    with claim(directory := path.absolute(), "eval"):
        if (directory / RESULTS).exists() and not _is_results_file(_read_json(directory / RESULTS)):
            raise UsageError(
                f"{directory / RESULTS} was not written by strop, and would be replaced. Move it elsewhere."
            )
        if not config.eval.traces:
            _check_origin(directory, origin)
            _check_inputs(directory, config, envs)
        write_text(directory / ORIGIN, json.dumps(origin, indent=2) + "\n")
        if changed_settings(directory, config) != {}:
            write_text(directory / "config.toml", to_toml(config))
        with writing(directory / "traces"):
            (directory / "traces").mkdir(exist_ok=True)
        yield directory


def save_results(directory: Path, results: Mapping[str, Any]) -> None:
    """Write `results.json`. Different results that were there before are copied to `earlier/`."""
    file, text = directory / RESULTS, json.dumps(results, indent=2) + "\n"
    if file.exists() and (before := file.read_text()) != text:
        copies = (directory / EARLIER / f"results-{number}.json" for number in count(1))
        write_text(copy := next(copy for copy in copies if not copy.exists()), before)
        log.info("The earlier results are now in %s.", copy)
    write_text(file, text)


def rescored_traces(directory: Path) -> OwnedFolder:
    """The `traces/` folder of an evaluation that rescores saved traces."""
    by_file = (metrics.get("reward_by_file", ()) for metrics in _read_json(directory / RESULTS).values())
    names = {f"{name}.jsonl" for each in by_file for name in each}
    return OwnedFolder(directory, "traces", names.__contains__, TRACE_FILE.fullmatch)


def move_evaluation_aside(path: Path, command: str) -> None:
    """If `path` holds an evaluation, move it into `evals/`, so that `command` can use `path` as its output_dir."""
    if _read_json(path / MARKER).get("command") != "eval":
        return
    with claim(path, "eval"), writing(path):
        refuse_taken(path, ["metrics.jsonl"])
        target = path / NESTED / _folder_name(_read_json(path / ORIGIN))
        rescored = [f"traces/{name}" for name in rescored_traces(path).ours()]
        earlier = [f"{EARLIER}/{file.name}" for file in path.glob(f"{EARLIER}/*") if _EARLIER_FILE.fullmatch(file.name)]
        names = [RESULTS, "traces/eval.jsonl", *rescored, *earlier, "tokenizer/tokenizer.json", "config.toml", ORIGIN]
        names = [name for name in names if (path / name).exists()]
        names += images_named_in(path, (name for name in names if name.endswith(".jsonl")))
        refuse_taken(target, names)
        target.mkdir(parents=True, exist_ok=True)
        write_text(target / MARKER, (path / MARKER).read_text())
        for name in names:
            (target / name).parent.mkdir(exist_ok=True)
            (path / name).rename(target / name)
        start_marker(path, command)
        for name in ("traces", "tokenizer", IMAGES, EARLIER):
            with suppress(OSError):  # it holds files of the user's
                (path / name).rmdir()
    log.info("The evaluation that was in %s is now in %s.", path, target)


def _is_results_file(found: Mapping[str, Any]) -> bool:
    return bool(found) and all(isinstance(metrics, dict) and "format" in metrics for metrics in found.values())


def _check_inputs(path: Path, config: Config, envs: Mapping[str, Env]) -> None:
    """Compare the weights, the tasks and the code with those that produced the saved rollouts."""
    marker, inputs = read_marker(path), environment_digests(envs)
    identity = {} if config.inference.urls else {"digest": model_identity(config.model)["digest"]}
    if (traces := path / "traces" / "eval.jsonl").exists() and traces.stat().st_size:
        if marker.get("model", identity) != identity:
            raise UsageError(
                f'{path} holds an evaluation of other weights than "{config.model}" has now. Set another output_dir.'
            )
        if changed := changed_inputs(marker.get("inputs", {}), inputs):
            log.warning(
                "These have changed since the last evaluation: %s. Saved rollouts of unchanged tasks are kept, and "
                "scored again. To sample them all again, set another output_dir.",
                changed,
            )
    update_marker(path, inputs=inputs, model=identity)


def _origin(config: Config) -> dict[str, Any]:
    """The settings that decide what is sampled. Traces of different origins must not be mixed."""
    values = stored(config)
    envs = [{key: value for key, value in env.items() if key != "weight"} for env in values["env"]]
    if config.eval.traces:
        return {"format": ORIGIN_FORMAT, "traces": config.eval.traces, "env": envs}
    source: dict[str, Any] = (
        {"inference": {"urls": sorted(config.inference.urls)}}
        if config.inference.urls
        else {"dtype": config.dtype, "model_files": _fingerprint(user_path(config.model))}
    )
    if config.processor_kwargs and not config.inference.urls:
        source["processor_kwargs"] = values["processor_kwargs"]
    rollout = {key: values["rollout"][key] for key in ("max_tokens", "temperature", "top_p", "top_k", "min_p")}
    rollout |= {key: values["rollout"][key] for key in ("stop", "chat_template_kwargs") if values["rollout"][key]}
    shared = {"format": ORIGIN_FORMAT, "model": config.model, "seed": config.seed, "env": envs, "rollout": rollout}
    return shared | source


def _fingerprint(folder: Path) -> str:
    """A hash of the weight files' names and times, which changes when further training replaces them."""
    files = sorted(folder.glob("*.safetensors")) if os.path.isdir(folder) else []  # noqa: PTH112 (no error for a long name)
    return f"{derive_seed(*(f'{file.name} {file.stat().st_mtime_ns}' for file in files if file.exists())):016x}"


def _check_origin(path: Path, origin: dict[str, Any]) -> None:
    changes = differences(_read_json(path / ORIGIN), origin)
    if changes and any(file.stat().st_size for file in path.glob("traces/*.jsonl")):
        raise UsageError(
            f"{path} holds an evaluation with other settings:\n  "
            + "\n  ".join(changes.values())
            + f"\nSet another output_dir to sample again, or add eval.traces={path} to score its traces again."
        )


def _warn_if_not_trained_model(config: Config, trained: Path) -> None:
    if not config.eval.traces and trained.is_dir() and trained.resolve() != user_path(config.model).resolve():
        log.warning("This evaluates %s. For the model that was trained, add model=%s", config.model, trained)


def _folder_name(origin: dict[str, Any], prefix: str = "") -> str:
    subject = Path(origin["model"]).name if "model" in origin else "rescored"
    readable = re.sub(r"[^\w+.-]", "-", f"{prefix}-{subject}").strip("-.")[:80]
    return f"{readable}-{derive_seed(json.dumps(origin, sort_keys=True)) % 16**8:08x}"


def _read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or {} if it cannot be read. `claim` reports what is wrong with the directory."""
    with suppress(OSError, ValueError):
        if isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}
