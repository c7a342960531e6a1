"""`strop sft`: check what can be checked quickly, read the examples, claim the directory, then train."""

import logging
import re
from pathlib import Path

from rich.progress import Progress

from strop.commands.config import Config, OnStep, Source, check_stopping, resolve
from strop.commands.eval.directory import move_evaluation_aside
from strop.commands.launching import in_slurm_job, launch_others, submit
from strop.commands.resume import CHANGEABLE, prepare_run
from strop.core.errors import UsageError
from strop.core.garbage import gc_paused
from strop.core.interruption import run_interruptibly
from strop.core.paths import from_current_directory
from strop.data.examples import Example, ExampleReader, open_rows
from strop.model.hub import asking_hub_once
from strop.orchestrator.sft import Dataset
from strop.run.checkpoints import Checkpoint
from strop.run.directory import RunDirectory, claim
from strop.run.display import showing
from strop.run.inputs import digest
from strop.run.result import RunResult, read_result
from strop.storage.paths import located

# Nothing is sampled, and the checkpoint's digest notices whatever changes the examples.
SFT_CHANGEABLE = (*CHANGEABLE, "env.", "rollout.", "data.path", "data.eval_", "data.epochs", "data.skip_invalid")


@from_current_directory()
@asking_hub_once()
def sft(config: Source, *, on_step: OnStep | None = None) -> RunResult:
    """Fine-tune on the conversations in `data.path`, or by DPO on its pairs; or resume the run in `output_dir`.

    `config` is the path of a TOML file, or a dict of the same shape. With `launch.mode = "slurm"` this returns once
    the job is submitted, and the result's `job` is its id. `on_step` is as in `strop.rl`.
    """
    settings = _with_output_dir(resolve(config)[0])
    check_stopping(settings, on_step)
    with showing("step") as progress:
        if settings.launch.mode == "slurm":
            open_rows(settings.data)  # a missing file should not first queue
            return submit(settings, "sft")
        return _run(settings, progress, on_step)


@from_current_directory()
@asking_hub_once()
def slurm_job(config: Config) -> None:
    config = _with_output_dir(config)
    with showing("step") as progress:
        in_slurm_job(config, lambda: _run(config, progress))


def _run(settings: Config, progress: Progress, on_step: OnStep | None = None) -> RunResult:
    rows, eval_rows = open_rows(settings.data)
    with gc_paused():  # torch takes seconds to import, so checks come first
        from strop.commands.training import Run, train_sft

    reader = _example_reader(settings)
    examples = reader.read(rows, settings.data.filters)
    if not examples:
        raise UsageError(f"No row of {settings.data.path} is left to train on. Loosen data.filters.")
    given = reader.read(eval_rows, {}) if eval_rows else None

    if isinstance(location := located(str(settings.output_dir)), Path):
        move_evaluation_aside(location, "sft")
    with claim(location, "sft") as path:
        directory = RunDirectory(path)
        checkpoint = directory.checkpoints.newest()
        dataset = _dataset(settings, examples, given, checkpoint)
        if (settings.eval.patience or settings.checkpoint.keep_best) and not dataset.validation:
            raise UsageError("eval.patience and checkpoint.keep_best need a validation set. Raise data.eval_count.")
        objective = settings.objective.supervised(pairs=bool(reader.paired))
        settings = settings.model_copy(update={"objective": objective, "steps": _steps(settings, dataset)})
        if checkpoint:
            _check_resumable(settings, dataset, checkpoint)
        settings = prepare_run(directory, settings, checkpoint, SFT_CHANGEABLE, _validation_digest(dataset))
        with launch_others(settings, "sft") as (topology, child_failed):
            run = Run(settings, topology, directory, checkpoint, progress, child_failed, on_step)
            run_interruptibly(train_sft(run, dataset, reader.transcriber))
        return read_result(str(settings.output_dir))


def _example_reader(config: Config) -> ExampleReader:
    from strop.commands.build import load_transcriber
    from strop.model.device import keep_freed_memory

    keep_freed_memory()  # before any thread starts
    transcriber, context = load_transcriber(config)
    logging.getLogger("strop").info("Reading %s.", config.data.path)
    return ExampleReader(transcriber, min(config.data.max_tokens or context, context), config.data.skip_invalid)


def _with_output_dir(config: Config) -> Config:
    name = Path(str(config.data.path)).name.partition(".")[0]
    return config.model_copy(
        update={"output_dir": config.output_dir or "runs/sft-" + re.sub(r"[^\w+-]", "-", name)[:100]}
    )


def _dataset(
    config: Config, examples: list[Example], given: list[Example] | None, checkpoint: Checkpoint | None
) -> Dataset:
    """Without validation nothing is held out by default. A resumed run keeps the choice that it began with."""
    validates = checkpoint.rollouts["validates"] if checkpoint else config.eval.every
    count = 0 if config.data.eval_count is None and given is None and not validates else config.data.eval_count
    return Dataset.of(examples, given, count, config.data.examples_per_step, config.seed)


def _steps(config: Config, dataset: Dataset) -> int:
    if config.data.epochs is None:
        return config.steps
    steps = dataset.steps_in(config.data.epochs)
    return min(steps, config.steps) if "steps" in config.model_fields_set else steps


def _check_resumable(config: Config, dataset: Dataset, checkpoint: Checkpoint) -> None:
    if checkpoint.rollouts["digest"] != dataset.state["digest"]:
        raise UsageError(
            f"{config.output_dir} holds a run on other examples than those that {config.data.path} gives now, with "
            "these [data] settings and this model. Restore them to resume it, or set another output_dir."
        )


def _validation_digest(dataset: Dataset) -> dict[str, str]:
    sequences = (each for example in dataset.validation for side in example.sides for each in side)
    parts = (each.token_ids.tobytes().hex() + "".join(span.image.digest for span in each.images) for each in sequences)
    return {"the validation examples": digest(parts)}
