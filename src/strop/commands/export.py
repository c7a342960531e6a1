"""`strop export`: write one of a run's checkpoints as a Hugging Face model, with the code that writes `model/`."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from strop.commands.config import Config
from strop.commands.resume import recorded_settings
from strop.core.errors import UsageError
from strop.core.paths import user_path
from strop.core.settings import stored
from strop.model.hub import CheckpointBase, has_base, local_folder
from strop.run.checkpoints import Checkpoint
from strop.run.directory import RunDirectory
from strop.run.display import showing
from strop.run.ownership import read_marker
from strop.storage.files import draft_folder, move_files
from strop.storage.paths import fetched, is_url, located, sizes
from strop.tinker.checkpoints import Saved, TinkerCheckpoints

log = logging.getLogger("strop")

DTYPES = ("float32", "bfloat16", "float16")

Writer = Callable[[Path, str, bool], None]
"""Writes one checkpoint to a folder, given the dtype and whether to write only the adapter."""


def export(run: str, to: str, step: str | None, dtype: str, adapter: bool) -> None:
    """`run` is a run's directory, or one of its checkpoints. By default the newest checkpoint is exported."""
    if dtype not in DTYPES:
        raise UsageError(f'--dtype is "{dtype}". Choose from: {", ".join(DTYPES)}.')
    target = user_path(to).absolute()
    if is_url(to) or (target.exists() and (not target.is_dir() or any(target.iterdir()))):
        raise UsageError(f"--to {to} must be a local folder that is new or empty, so that nothing is overwritten.")
    if adapter and dtype != "float32":
        raise UsageError("An adapter is always written in float32. Leave out --dtype.")
    with showing("step"):
        name, write = _tinker_checkpoint(run, step) or _run_checkpoint(run, step, adapter)
        with draft_folder(target) as draft:
            write(Path(str(draft)), dtype, adapter)
            move_files(draft, target, list(sizes(draft)))
    print(f"The {'adapter' if adapter else 'model'} of {name} is in {to}")


def _run_checkpoint(run: str, step: str | None, adapter: bool) -> tuple[str, Writer]:
    if not is_url(run) and (folder := local_folder(run)).parent.name == "checkpoints" and step is None:
        run, step = str(folder.parents[1]), folder.name.removeprefix("step-")
    directory = RunDirectory(located(run))
    try:
        command, config = read_marker(directory.path)["command"], recorded_settings(directory.path)
    except (OSError, ValueError, KeyError, TypeError):
        raise UsageError(f"{run} is not a run. Give the output_dir of `strop rl` or `strop sft`.") from None
    if adapter and not config.lora.rank:
        raise UsageError(f"{run} trained every weight, so it has no adapter. Leave out --adapter.")
    checkpoint = _chosen(directory, step)
    return f"step {checkpoint.step}", partial(_write, directory, checkpoint, config, command)


def _chosen(directory: RunDirectory, step: str | None) -> Checkpoint:
    if step is None:
        if not (newest := directory.checkpoints.newest()):
            raise UsageError(f"{directory.path} has no checkpoint to export.")
        return newest
    if step.isdecimal() and len(step) < 20:
        return directory.checkpoints.at(int(step))
    if step != "best":
        raise UsageError(f'--step is "{step}". Give a number, or "best".')
    if (best := directory.best_step()) is None:
        raise UsageError(f"{directory.path} has no evaluation after a step, so no step is the best. Give a number.")
    if best not in directory.checkpoints.steps():
        raise UsageError(
            f"Step {best} had the best evaluation, and its checkpoint was not kept. Give one of the steps "
            f"{directory.checkpoints.steps()}, and set checkpoint.keep_best = true in later runs."
        )
    if (scores := directory.scores()).get(0, scores[best]) > scores[best]:
        log.warning("Step %d is the best of the trained steps, but the model scored higher before training.", best)
    return directory.checkpoints.at(best)


def _write(
    run: RunDirectory, checkpoint: Checkpoint, config: Config, command: str, folder: Path, dtype: str, adapter: bool
) -> None:
    import torch  # which takes seconds, so checks come first

    from strop.commands.build import load_template, load_transcriber
    from strop.model import lora
    from strop.model.checkpoint import TrainedWeights, read_state, upgraded
    from strop.model.device import compute_dtype
    from strop.model.export import export_model
    from strop.model.loading import load_model, reading
    from strop.run.model_folder import finish_model

    base, cpu = CheckpointBase.read(checkpoint.folder), torch.device("cpu")
    source = base.locate(checkpoint.folder)
    base.check_unchanged(checkpoint.folder)
    # The base stays memory-mapped, unless it must be quantised or rounded to the compute dtype as it was in training.
    quantize = None if adapter else config.lora.quantize
    loaded_dtype = compute_dtype(cpu, config.dtype) if quantize or (base.lora and has_base(source)) else None
    model = load_model(source, cpu, loaded_dtype, quantize=quantize)
    if base.lora:
        lora.attach(model, config.lora)
    with fetched(str(checkpoint.folder)) as files, reading(files):
        trained = TrainedWeights(upgraded(read_state(files), model))
        expected = {name: each.shape for name, each in model.named_parameters() if each.requires_grad}
        if {name: tensor.shape for name, tensor in trained.items()} != expected:
            raise ValueError(f'it does not fit the model that is now at "{base.name}"')
        export_model(str(folder), model, trained, getattr(torch, dtype), merge=not adapter)
    original, stop_id = config.model_copy(update={"model": base.name}), base.stop_id
    if command == "sft" and stop_id is None:  # release 0.1.0 did not record it
        stop_id = load_transcriber(original)[0].added_stop_id
    if adapter and stop_id is not None:
        model.generation.eos_token_id = sorted({*model.eos_token_ids, stop_id})
        model.generation.to_json_file(folder / "generation_config.json")
    elif not adapter:
        rows = [row for row in run.metrics() if row["step"] <= checkpoint.step]
        finish_model(folder, stored(config), command, rows, load_template(original).tokenizer, stop_id)


def _tinker_checkpoint(run: str, name: str | None) -> tuple[str, Writer] | None:
    """The newest checkpoint within the folder `run`, if that is in the `output_dir` of `strop tinker`.

    `name` is a checkpoint's name, its `tinker://` path, or its step.
    """

    def is_output_dir(path: Path) -> bool:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return read_marker(path)["command"] == "tinker"
        return False

    if is_url(run):
        return None
    folder = local_folder(run).resolve()
    if (root := next(filter(is_output_dir, [folder, *folder.parents[:3]]), None)) is None:
        return None
    checkpoints = TinkerCheckpoints(root)
    found = {checkpoints.folder(path): (path, saved) for path, saved in checkpoints.listed().items()}
    within = [each for each in found if each.is_relative_to(folder)]
    named = [each for each in within if name in (None, each.name, found[each][0])]
    for each in named or [each for each in within if name == str(found[each][1].step)]:
        return str(each), partial(_write_tinker, each, found[each][1])
    raise UsageError(f"{folder} has no checkpoint{f' of the name or step {name}' if name else ''}.")


def _write_tinker(checkpoint: Path, saved: Saved, folder: Path, dtype: str, adapter: bool) -> None:
    import torch

    from strop.model import export, lora
    from strop.model.checkpoint import TrainedWeights, read_weights_of
    from strop.model.loading import load_model, reading
    from strop.tinker.trainer import chosen_layers

    cpu, stored_dtype = torch.device("cpu"), getattr(torch, dtype)
    if not adapter:  # loading merges the adapter, and unties an LM head that it has changed from the embedding
        model = load_model(checkpoint, cpu)
        model.cast(stored_dtype)
        export.export(folder, model, ((name, each.detach()) for name, each in model.named_parameters()), stored_dtype)
        return
    (base := CheckpointBase.read(checkpoint)).check_unchanged(checkpoint)
    (model := load_model(base.locate(checkpoint), cpu, None)).add_head_adapter()
    lora.attach(model, saved.adapter.lora, chosen_layers(model, saved.adapter))
    with reading(checkpoint):
        export.export_model(str(folder), model, TrainedWeights(read_weights_of(checkpoint)), merge=False)
