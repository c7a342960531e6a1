"""The run directory: who may write to it, and its settings, metrics and traces."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from strop.core.errors import UsageError
from strop.core.records import RUN_FORMAT
from strop.run.checkpoints import Checkpoints
from strop.run.ownership import MARKER, OwnedFolder, read_marker, update_marker
from strop.run.warnings import comparable
from strop.storage.files import append_text, read_lines, remove_drafts, write_text
from strop.storage.images import IMAGES, ImageStore
from strop.storage.locks import locked
from strop.storage.paths import Location

TRACE_FILE = re.compile(r"(?:train|eval)-(\d{6,})\.jsonl")
_WEIGHTS = re.compile(r"(adapter/adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_OTHER_MODEL_FILES = re.compile(
    r"README\.md|(generation_|tokenizer_|adapter/adapter_)?config\.json|tokenizer\.(json|model)|chat_template\.jinja"
    r"|(special_tokens_map|added_tokens|vocab)\.json|merges\.txt"
)
_OUR_NAMES = (
    "config.toml",
    "metrics.jsonl",
    "results.json",
    "origin.json",
    "wandb.json",
    "traces",
    "checkpoints",
    "model",
    "tokenizer",
)


@contextmanager
def claim(path: Location, command: str) -> Iterator[Location]:
    """Lock the directory for one command, and yield the path to write to."""
    if (
        isinstance(lock := path / ".lock", Path)
        and lock.is_file()
        and lock.stat().st_size
        and not (path / MARKER).exists()
    ):
        refuse_taken(path, [".lock"])  # taking the lock would empty it
    with locked(path) as held:
        if (held / MARKER).exists():
            _check_marker(held, command)
        else:
            refuse_taken(held, _OUR_NAMES)
            start_marker(held, command)
        if isinstance(path, Path):
            for folder in (path, path / "checkpoints", path / "traces", path / IMAGES):
                remove_drafts(folder)
        yield held


def refuse_taken(path: Location, names: Iterable[str]) -> None:
    for name in (name for name in names if (path / name).exists()):
        raise UsageError(f"{path} is not a strop run, and its {name} would be replaced. Set another output_dir.")


def start_marker(path: Location, command: str) -> None:
    write_text(path / MARKER, json.dumps({"format": RUN_FORMAT, "command": command, "files": {}}))


def _check_marker(path: Location, command: str) -> None:
    marker = path / MARKER
    try:
        found = json.loads(marker.read_text())
        version, owner = found["format"], found["command"]
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{marker} was not written by strop. Set another output_dir.") from None
    if version > RUN_FORMAT:
        raise UsageError(f"{path} has format {version}, from a newer strop. Upgrade strop to use it.")
    if owner != command:
        raise UsageError(f"{path} holds the output of `strop {owner}`. Set another output_dir.")


class RunDirectory:
    """The files of a training run."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self.model = path / "model"
        self.model_files = OwnedFolder(path, "model", self._written_by_first_release, _WEIGHTS.fullmatch)
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.images = ImageStore(path)
        self._metrics = path / "metrics.jsonl"
        self.last_row: dict[str, Any] = {}
        self._changed = False  # whether the next row is the first with other tasks or rewards

    def model_step(self) -> int | None:
        """The step of the weights in `model/`, if they are there."""
        marker = read_marker(self.path)
        if "model_step" not in marker:  # release 0.1.0 has it only in the model card
            with suppress(OSError, IndexError, ValueError):
                card = (self.model / "README.md").read_text()
                marker["model_step"] = int(re.findall(r" after ([\d,]+) steps of ", card)[0].replace(",", ""))
        weights = filter(_WEIGHTS.fullmatch, marker.get("files", {}).get("model", ()))
        whole = all((self.model / name).exists() for name in ("config.json", *weights))
        return marker.get("model_step") if whole else None

    @contextmanager
    def new_model(self) -> Iterator[Location]:
        """A folder to fill with the weights of the newest checkpoint. Its files then go into `model/`."""
        with self.model_files.replacing() as draft:
            yield draft
        checkpoint = self.checkpoints.newest()
        update_marker(self.path, model_step=checkpoint.step if checkpoint else None)

    def _written_by_first_release(self, name: str) -> bool:
        """Whether a file in `model/` has a name that release 0.1.0 wrote, and shows no sign of a later edit."""
        file, weights = self.model / name, self.model.glob("model*.safetensors")
        if not (_WEIGHTS.fullmatch(name) or _OTHER_MODEL_FILES.fullmatch(name)):
            return False
        if name == "README.md" and not re.fullmatch(rb"---\n.*, trained with strop\n.*```\n", file.read_bytes(), re.S):
            return False
        if not isinstance(file, Path):
            return True
        times = [each.stat().st_mtime for each in weights if isinstance(each, Path)]
        return file.stat().st_mtime <= max(times, default=math.inf) + 60

    def metrics(self) -> list[dict[str, Any]]:
        return list(read_lines(self._metrics))

    def scores(self) -> dict[int, float]:
        """Each evaluation's score, by step: the mean of the environments' rewards, or minus the validation loss."""
        found = {}
        for row in comparable(self.metrics()):
            keys = [f"{match[1]}/reward" for key in row if (match := re.fullmatch("(eval/.+)/errors", key))]
            values = [row[key] for key in keys if key in row] or [row.get("eval/loss")]
            if None not in values:
                found[row["step"]] = fmean(values) if keys else -values[0]
        return found

    def best_step(self) -> int | None:
        """The first of the trained steps with the best evaluation."""
        scores = self.scores()
        return max((step for step in scores if step), key=scores.__getitem__, default=None)

    def rewind(self, step: int) -> None:
        """Remove the metrics and traces after `step`, because a resumed run takes those steps again."""
        matches = ((file, TRACE_FILE.fullmatch(file.name)) for file in (self.path / "traces").glob("*.jsonl"))
        later = [file for file, match in matches if match and int(match[1]) > step]
        for file in later:
            with file.open("rb") as stream:
                if stream.read(10) != b'{"format":':
                    raise UsageError(f"{file} was not written by strop, and would be replaced. Move it elsewhere.")
        if (self.model_step() or 0) > max(step, 0):
            update_marker(self.path, model_step=None)
        self._changed = read_marker(self.path).get("changed_after") == step
        self._write_metrics([row for row in self.metrics() if row["step"] <= step])
        for file in later:
            file.unlink()

    def add_metrics(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """Append a step's row, or add to it if it is there: an evaluation may finish only after a resume."""
        row = {key: value if value is None or math.isfinite(value) else None for key, value in metrics.items()}
        if self._changed:
            row["changed"], self._changed = 1, False
        if self.last_row.get("step") == step:
            self._write_metrics([*self.metrics()[:-1], self.last_row | row])
            return
        self.last_row = {"step": step, **row}
        append_text(self._metrics, json.dumps(self.last_row) + "\n")

    def traces(self, split: str, step: int) -> Location:
        return self.path / "traces" / f"{split}-{step:06d}.jsonl"

    def add_traces(self, split: str, step: int, lines: Iterable[str]) -> None:
        write_text(self.traces(split, step), "".join(lines))

    def _write_metrics(self, rows: list[dict[str, Any]]) -> None:
        write_text(self._metrics, "".join(json.dumps(row) + "\n" for row in rows))
        self.last_row = rows[-1] if rows else {}


def keep_tokenizer(directory: Location, tokenizer: Any) -> None:
    """Store the tokenizer beside the traces, so that their token ids can be decoded wherever the run is copied."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        write_text(directory / "tokenizer" / "tokenizer.json", backend.to_str())
