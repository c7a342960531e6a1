"""What a run adds to an exported model: the chat template, the stop tokens and the model card."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from transformers import PreTrainedTokenizerBase

from strop.chat.template import without_tool_support
from strop.model.hub import ADAPTER_CONFIG, split_revision
from strop.run.warnings import comparable
from strop.storage.files import write_text
from strop.storage.paths import Location, is_url, staged

SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def finish_model(
    folder: Location,
    settings: Mapping[str, Any],
    command: str,
    rows: Sequence[Mapping[str, Any]],
    tokenizer: PreTrainedTokenizerBase,
    added_stop_id: int | None,
) -> None:
    """Add the run's changes to the files of an exported model. `settings` and the metrics' `rows` are for the card."""
    with staged(str(folder)) as local:
        write_card(local, settings, command, rows)
    if without_tool_support(tokenizer) is not None:
        _replace_template(folder, str(tokenizer.chat_template))
    if added_stop_id is not None:
        add_stop(folder, added_stop_id)


def _replace_template(folder: Location, template: str) -> None:
    """Put the tool-aware template in each place where the original has one, as readers differ in which they prefer."""
    for file in (folder / "chat_template.jinja", folder / "additional_chat_templates" / "tool_use.jinja"):
        if file.exists():
            write_text(file, template)
    settings = _read(folder / "tokenizer_config.json")
    if isinstance(named := settings.get("chat_template"), list):
        settings["chat_template"] = [
            each | {"template": template} if each["name"] in ("default", "tool_use") else each for each in named
        ]
    elif named:
        settings["chat_template"] = template
    if named:
        _write(folder / "tokenizer_config.json", settings)


def add_stop(folder: Location, token_id: int) -> None:
    """Add a stop token to the generation config, because SFT has taught a base model to end its turn with it."""
    generation = _read(folder / "generation_config.json")
    if not generation:  # the new file takes the place of these settings in config.json
        config = _read(folder / "config.json")
        tables = (config.get("text_config") or {}, config)
        generation = {key: table[key] for table in tables for key in SPECIAL_IDS if table.get(key) is not None}
    earlier = generation.get("eos_token_id")
    generation["eos_token_id"] = [*([earlier] if isinstance(earlier, int) else earlier or []), token_id]
    generation.pop("_from_model_config", None)
    _write(folder / "generation_config.json", generation)
    if (folder / "adapter" / ADAPTER_CONFIG).exists():
        _write(folder / "adapter" / "generation_config.json", generation)


def _read(file: Location) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.exists() else {}


def _write(file: Location, values: dict[str, Any]) -> None:
    write_text(file, json.dumps(values, indent=2, ensure_ascii=False) + "\n")


# A model card is published, and these settings describe only where the run took place.
_PRIVATE = ("output_dir", "server", "tinker", "launch", "inference", "checkpoint", "log")
_UNUSED = {"rl": ("data",), "sft": ("env", "rollout", "objective")}
_METHODS = {"rl": "reinforcement learning", "sft": "fine-tuning on examples"}


def write_card(folder: Path, config: Mapping[str, Any], command: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """The model card. `config` holds the settings as the run stores them, and `rows` are those of `metrics.jsonl`."""
    base = split_revision(config["model"])[0]
    from_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", base) and not Path(base).is_dir()
    left_out = _PRIVATE + _UNUSED[command]
    settings = {key: value for key, value in _without_urls(dict(config)).items() if key not in left_out}
    if config["objective"]["loss"] == "dpo":
        settings["objective"] = {"loss": "dpo", "dpo_beta": config["objective"]["dpo_beta"]}
    lines = [
        "---",
        *([f"base_model: {base}"] if from_hub else []),
        "library_name: transformers",
        f"pipeline_tag: {'image-text-to-text' if any(folder.glob('*processor_config.json')) else 'text-generation'}",
        f"tags: [strop, {command}]",
        "---\n",
        f"# {_plain(Path(base).name)}, trained with strop\n",
        f"This is {_plain(config['model'])} after {rows[-1]['step'] if rows else 0:,} steps of {_METHODS[command]}.\n",
        *_scores(comparable(rows)),
        f"## Settings\n\nThose of `strop {command}`, without any URL or secret.\n",
        _fenced(tomli_w.dumps(settings)),
    ]
    (folder / "README.md").write_text("\n".join(lines), encoding="utf-8", errors="replace")


def _scores(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    evaluated = [row for row in rows if any(key.startswith("eval/") for key in row)]
    heading = "On held-out data."
    if not evaluated:
        evaluated, heading = list(rows), "The run was not evaluated, so these are from single training steps."
    shown = [*evaluated[:-1][:1], *evaluated[-1:]]
    keys = [key for key in shown[-1] if key.startswith("eval/")] if shown else []
    yield f"## Scores\n\n{heading}\n"
    yield "| Metric |" + "".join(f" Step {row['step']:,} |" for row in shown)
    yield "|---|" + "---|" * len(shown)
    for key in keys or [key for row in shown[-1:] for key in row if re.match(r"reward|loss$", key)]:
        cells = ("" if row.get(key) is None else f"{row[key]:.4g}" for row in shown)
        yield f"| {_plain(key.removeprefix('eval/'))} | {' | '.join(cells)} |"
    yield ""


def _without_urls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_urls(item) for key, item in value.items() if not (isinstance(item, str) and is_url(item))}
    return [_without_urls(item) for item in value] if isinstance(value, list) else value


def _plain(text: str) -> str:
    """Escape text for Markdown."""
    return re.sub(r"[\\`*_\[\]<>|&!#~$]", r"\\\g<0>", " ".join(text.split()))


def _fenced(toml: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", toml))])
    return f"{fence}toml\n{toml}{fence}\n"
