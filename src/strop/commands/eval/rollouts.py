"""Run an evaluation's missing rollouts and save each as it finishes, or rescore the traces of an earlier run."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from rich.progress import Progress

from strop.commands.config import Config
from strop.commands.eval.directory import EARLIER, rescored_traces
from strop.commands.eval.results import Outcome, outcome_of, summary
from strop.core.concurrency import for_each
from strop.core.errors import InvalidImage, UsageError
from strop.core.message import as_messages, image_parts
from strop.core.paths import user_path
from strop.core.records import checked_trace, trace_line, with_full_tasks
from strop.core.sampler import derive_seed
from strop.core.task import Task, label_of
from strop.core.trace import Trace
from strop.envs.env import Env, GroupEnv, add_group_rewards, has_group_rewards, rescore, without_rewards
from strop.rewards.reward import GroupReward
from strop.run.directory import TRACE_FILE
from strop.storage.files import PARTIAL, read_lines, writing
from strop.storage.images import ImageStore, with_images

log = logging.getLogger("strop")

Place = dict[str, Any]  # where a trace belongs in its run
RunRollout = Callable[[str, Env, Task, int], Awaitable[Trace]]  # (environment name, environment, task, seed)

SCORED_AT_ONCE = 32
_PLACE_KEYS = ("step", "split", "env", "group", "sample")
ENDPOINT_CONCURRENCY = 32
MAX_EVAL_ROLLOUTS = 10**7
LOG_EVERY_SECONDS = 30


def read_traces(file: Path) -> Iterator[tuple[Place, str, Trace]]:
    """Yield (place, task id, trace) for each line of a trace file."""
    for number, record in enumerate(with_full_tasks(read_lines(file)), 1):
        try:
            place = {"env": record["env"], "group": record["group"]}
            found = place | {key: record[key] for key in _PLACE_KEYS if key in record}, record["task_id"]
            trace = checked_trace(with_images(record, file.parent.parent))
        except InvalidImage as error:
            raise InvalidImage(f"{file}, line {number}: {error}") from None
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"{file}, line {number} is not a trace that strop saved.") from None
        yield *found, trace


def _append_line(file: Path, line: str) -> None:
    with writing(file), file.open("a", encoding="utf-8") as lines:
        lines.write(line)


def _episode_finished(trace: Trace, env: Env) -> bool:
    """Whether the episode ran to its end, so that it can be rescored. Only its scoring may have failed."""
    if trace.error is None or isinstance(env, GroupEnv):
        return trace.error is None
    return trace.error.kind == "reward" and not trace.error.message.startswith("chat.reward")


def _is_same(task: Task, saved_id: str, saved: Task) -> bool:
    """Release 0.1.0 computed a task's id from its data URLs, and not from the digests of their images."""
    return task.id == saved_id or (bool(image_parts(as_messages(saved.prompt))) and task.id == saved.id)


class RolloutId(NamedTuple):
    """One rollout of an evaluation. `group` is the task's index."""

    env: str
    group: int
    sample: int


def _key_of(place: Place) -> RolloutId:
    return RolloutId(place["env"], place["group"], place.get("sample", 0))


def tasks_to_evaluate(config: Config, envs: Mapping[str, Env]) -> dict[str, Sequence[Task]]:
    chosen = {}
    for name, env in envs.items():
        if not (tasks := env.eval_tasks or env.tasks):
            raise UsageError(f'The environment "{name}" has no tasks, so there is nothing to evaluate.')
        if not env.eval_tasks:
            log.warning('"%s" has no eval_tasks, so it is evaluated on its training tasks.', name)
        if (count := config.eval.count(len(tasks))) < len(tasks):
            log.info(
                'Using only the first %d of the %d tasks of "%s". eval.tasks=all uses all.', count, len(tasks), name
            )
        chosen[name] = tasks[:count]
    if (rollouts := config.eval.samples * sum(map(len, chosen.values()))) > MAX_EVAL_ROLLOUTS:
        raise UsageError(
            f"That is {rollouts:,} rollouts, and the limit is {MAX_EVAL_ROLLOUTS:,}. Lower eval.tasks or eval.samples."
        )
    return chosen


class Evaluation:
    """An evaluation in progress. Its trace file is also its checkpoint."""

    def __init__(
        self, config: Config, envs: Mapping[str, Env], tasks: Mapping[str, Sequence[Task]], directory: Path
    ) -> None:
        self._config = config
        self._envs = envs
        self._tasks = tasks
        self._file = directory / "traces" / "eval.jsonl"
        self._images = ImageStore(directory)
        self._outcomes: dict[RolloutId, Outcome | None] = {
            RolloutId(name, group, sample): None
            for name in tasks
            for group in range(len(tasks[name]))
            for sample in range(config.eval.samples)
        }
        self._held: dict[tuple[str, int], dict[RolloutId, Trace]] = defaultdict(dict)  # see `_finish`
        self._has_repeats = False
        self._large_tasks: set[str] = set()
        self._warned: set[tuple[str, str]] = set()

    async def run(
        self, runner: AbstractAsyncContextManager[RunRollout], progress: Progress
    ) -> dict[str, dict[str, Any]]:
        """Return the results. `runner` is entered, and so the model loaded, only if rollouts are missing."""
        await self._resume()
        missing = [key for key, outcome in self._outcomes.items() if not outcome and key not in self._held[key[:2]]]
        if kept := len(self._outcomes) - len(missing):
            log.info("Resuming: %d saved rollouts were scored again, and %d are left to run.", kept, len(missing))
        if missing:
            async with runner as rollout:
                await self._sample(missing, rollout, progress)
        if self._has_repeats:
            with self._rewriting() as draft:
                for place, _, trace in self._latest():
                    self._append(draft, _key_of(place), trace)
        return {name: await self._summary(name) for name in self._tasks}

    async def _resume(self) -> None:
        """Load the saved rollouts, and rescore them, since the reward code may have changed."""
        as_saved: dict[RolloutId, Trace] = {}

        async def keep(saved: tuple[Place, str, Trace]) -> None:
            place, task_id, trace = saved
            key = _key_of(place)
            if key not in self._outcomes:  # from a larger evaluation: keep it, in case that is run again
                self._append(draft, key, trace)
            elif not _is_same(task := self._tasks[key.env][key.group], task_id, trace.task):  # the tasks have changed
                (earlier := self._file.parents[1] / EARLIER).mkdir(exist_ok=True)
                _append_line(earlier / "replaced-traces.jsonl", trace_line(trace, store=self._images.add, **place))
            elif _episode_finished(trace, self._envs[key.env]):
                trace.task = task  # the saved task lost its Python types in JSON
                as_saved[key] = replace(trace, info=dict(trace.info))
                await rescore(trace, self._envs[key.env], self._config.rollout.timeout_seconds)
                await self._finish(draft, key, trace)
                if key not in self._held[key[:2]]:
                    del as_saved[key]

        with self._rewriting() as draft:
            await for_each(self._latest(), keep, SCORED_AT_ONCE)
            # A rollout that is held for the rest of its group stays in the file, and is written again once scored.
            for key in (key for group in self._held.values() for key in group):
                self._append(draft, key, as_saved[key])
                self._has_repeats = True

    def _latest(self) -> Iterator[tuple[Place, str, Trace]]:
        """The last saved line of each rollout."""
        last = {_key_of(place): number for number, (place, _, _) in enumerate(read_traces(self._file))}
        return (saved for number, saved in enumerate(read_traces(self._file)) if last[_key_of(saved[0])] == number)

    @contextmanager
    def _rewriting(self) -> Iterator[Path]:
        """An empty file that replaces the trace file at the end of the block."""
        draft, self._large_tasks = self._file.with_name(f".{self._file.name}{PARTIAL}"), set()
        with writing(draft):
            draft.write_bytes(b"")
        yield draft
        with writing(self._file), draft.open("rb") as written:
            os.fsync(written.fileno())
            draft.replace(self._file)

    async def _sample(self, keys: Sequence[RolloutId], rollout: RunRollout, progress: Progress) -> None:
        config, total = self._config, len(self._outcomes)
        done, shown = total - len(keys), time.monotonic()
        bar = progress.add_task("", total=total, completed=done)

        async def sample_one(key: RolloutId) -> None:
            nonlocal done, shown
            # A task's first sample has the seed that evaluation during training gives it.
            seed = derive_seed(config.seed, "eval", *(key if key.sample else key[:2]))
            env = without_rewards(self._envs[key.env], lambda reward: isinstance(reward, GroupReward))
            await self._finish(self._file, key, await rollout(key.env, env, self._tasks[key.env][key.group], seed))
            done += 1
            progress.update(bar, completed=done)
            if progress.disable and time.monotonic() - shown > LOG_EVERY_SECONDS:
                shown = time.monotonic()
                log.info("rollout %d/%d", done, total)

        default = ENDPOINT_CONCURRENCY if config.inference.urls else config.inference.max_sequences
        await for_each(keys, sample_one, min(config.eval.concurrency or default, len(keys)))

    async def _finish(self, file: Path, key: RolloutId, trace: Trace) -> None:
        """Record the trace. With group rewards, hold it until all of its task's samples can be scored."""
        env, group = self._envs[key.env], {key: trace}
        if has_group_rewards(env):
            self._held[key[:2]] |= group
            if len(self._held[key[:2]]) < self._config.eval.samples:
                return
            group = dict(sorted(self._held.pop(key[:2]).items()))
            await add_group_rewards(list(group.values()), env, self._config.rollout.timeout_seconds)
        for each in group.items():
            await self._record(file, *each)

    async def _record(self, file: Path, key: RolloutId, trace: Trace) -> None:
        self._append(file, key, trace)
        self._outcomes[key] = await outcome_of(trace, self._envs[key.env])
        if trace.error and (kind := (key.env, trace.error.kind)) not in self._warned:
            self._warned.add(kind)
            log.warning('A rollout of "%s" failed, on %s: %s', key.env, label_of(trace.task), trace.error.message)

    async def _summary(self, name: str) -> dict[str, Any]:
        tasks: list[list[Outcome]] = [[] for _ in self._tasks[name]]
        for key, outcome in self._outcomes.items():
            if key.env == name and outcome:
                tasks[key.group].append(outcome)
        env = self._envs[name]
        return await summary(tasks) | {"tasks_available": len(env.eval_tasks or env.tasks)}

    def _append(self, file: Path, key: RolloutId, trace: Trace) -> None:
        line = trace_line(trace, self._large_tasks, self._images.add, step=0, split="eval", **key._asdict())
        _append_line(file, line)


def trace_files(source: str) -> list[Path]:
    """Resolve `eval.traces`, which names a trace file, a folder of them, or a run directory."""
    path = user_path(source).absolute()
    folder = path / "traces" if (path / "traces").is_dir() else path
    files = [path] if path.is_file() else sorted(folder.glob("*.jsonl"))
    if (folder.parent / "run.json").is_file():  # the user may have put other files beside a run's traces
        files = [file for file in files if file.name == "eval.jsonl" or TRACE_FILE.fullmatch(file.name)] or files
    if not files:
        raise UsageError(f'eval.traces = "{source}" has no traces. Give the output_dir of a run, or a file of traces.')
    return files


async def rescore_files(
    config: Config, envs: Mapping[str, Env], files: Sequence[Path], directory: Path
) -> dict[str, dict[str, Any]]:
    """Rescore saved traces with the current rewards, into files of the same names. Each group counts as one task."""
    if any(file.resolve().is_relative_to((directory / "traces").resolve()) for file in files):
        raise UsageError(f"The traces in {directory} would replace themselves. Set another output_dir.")
    for name in (name for name, env in envs.items() if isinstance(env, GroupEnv)):
        log.warning('"%s" scores its rollouts only while it runs them, so its saved rewards are kept.', name)
    # A saved task lost its Python types in JSON, so use the environment's own task if it still exists.
    tasks = {task.id: task for env in envs.values() for task in chain(env.tasks, env.eval_tasks)}
    groups: dict[str, dict[tuple[str, int], list[Outcome]]] = defaultdict(lambda: defaultdict(list))
    before: dict[str, dict[tuple[str, int], list[float]]] = defaultdict(lambda: defaultdict(list))
    others: set[str] = set()
    large_tasks: dict[str, set[str]] = defaultdict(set)
    images = ImageStore(directory)

    def scored_together(file: Path) -> Iterator[tuple[str, str, list[tuple[Place, str, Trace]]]]:
        """Each trace alone, or whole groups for an environment that has group rewards."""
        whole = defaultdict(list)
        for saved in read_traces(file):
            if (name := saved[0]["env"]) not in envs:
                others.add(name)
            elif has_group_rewards(envs[name]):
                whole[name, saved[0]["group"]].append(saved)
            else:
                yield file.stem, name, [saved]
        yield from ((file.stem, name, group) for (name, _), group in whole.items())

    async def score(job: tuple[str, str, list[tuple[Place, str, Trace]]]) -> None:
        (file_name, name, saved), seconds = job, config.rollout.timeout_seconds
        for place, task_id, trace in saved:
            if trace.reward is not None:
                before[name][file_name, place["group"]].append(trace.reward)
            if _episode_finished(trace, envs[name]):
                trace.task = tasks.get(task_id, trace.task)
                await rescore(trace, envs[name], seconds)
        await add_group_rewards([trace for _, _, trace in saved], envs[name], seconds)
        for place, _, trace in saved:
            groups[name][file_name, place["group"]].append(await outcome_of(trace, envs[name]))
            line = trace_line(trace, large_tasks[file_name], images.add, **place)
            _append_line(Path(str(draft), f"{file_name}.jsonl"), line)

    with rescored_traces(directory).replacing() as draft:
        await for_each(chain.from_iterable(map(scored_together, files)), score, SCORED_AT_ONCE)
        if not groups:
            names = ", ".join(sorted(others))
            hint = f" They are of {names}. Add env.0.label={min(others)} to use them." if others else ""
            raise UsageError(f"No saved trace is of {', '.join(envs)}.{hint}")
    for name in sorted(others):
        log.warning('The traces of "%s" are left out, because no environment has that name.', name)
    # Like the new `reward`, the old mean gives every group the same weight.
    old_means = {name: fmean(map(fmean, rewards.values())) for name, rewards in before.items()}
    return {
        name: await summary(list(groups[name].values()))
        | {"reward_before": old_means.get(name), "reward_by_file": _by_file(groups[name])}
        for name in envs
        if name in groups
    }


def _by_file(groups: Mapping[tuple[str, int], Sequence[Outcome]]) -> dict[str, float]:
    """The mean reward of each file. For a training run, this is its reward curve under the new rewards."""
    rewards: dict[str, list[float]] = defaultdict(list)
    for (file_name, _), outcomes in groups.items():
        rewards[file_name] += [outcome.reward for outcome in outcomes if outcome.reward is not None]
    return {file_name: fmean(values) for file_name, values in sorted(rewards.items()) if values}
