"""`strop check`: check the tasks, then the rewards, and then the model, within a time limit."""

import logging
import math
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from strop.commands.check.gold import (
    Probe,
    gold_findings,
    is_built_in,
    is_single_turn,
    shuffled_tasks,
    solution_findings,
    try_golds,
)
from strop.commands.check.judges import is_judge
from strop.commands.check.junk import junk_findings
from strop.commands.check.report import Finding, Report, counted, first_few, quoted
from strop.commands.config import Config, Source, check_trainable, load_envs, resolve
from strop.core.garbage import gc_paused
from strop.core.interruption import run_interruptibly
from strop.core.message import as_messages
from strop.core.paths import from_current_directory
from strop.core.task import Task
from strop.data.images import image_keys
from strop.envs.env import Env, GroupEnv, without_rewards
from strop.envs.harbor.env import HarborEnv
from strop.model.hub import asking_hub_once
from strop.rewards.signatures import compares_rollouts
from strop.run.display import showing

log = logging.getLogger("strop")

TOTAL_SECONDS = 50
PROBE_SECONDS = 6  # for the gold answers of all environments together, and again for the junk replies
MAX_GOLDS = 20_000
# The call budget for a user's reward, which may be a paid judge. Calls that the golds do not use go to junk replies.
GOLD_CALLS = 110
JUNK_CALLS = 90
MAX_COMPARED_TASKS = 300_000

# Known flaws of built-in environments' rewards. They are kept as published, so that scores stay comparable.
KNOWN_WEAKNESSES = {
    ("json-extract", "format"): "any JSON object earns 0.1, to lead a small model to the format.",
    ("reverse-text", "constant"): "difflib's ratio rewards any text that shares letters with the right one.",
    ("unscramble", "several answers"): "it looks for the longest right run, and takes nothing off for other lines.",
    ("ascii-tree", "several answers"): "it looks for the longest right block, and takes little off for other lines.",
}


@from_current_directory()
@asking_hub_once()
def check_run(config: Source) -> Report:
    """Report what would waste a training run with these settings. Writes no files."""
    deadline = time.monotonic() + TOTAL_SECONDS
    settings, objects = resolve(config)
    check_trainable(settings)
    with showing("check"):
        return run_interruptibly(_report(settings, load_envs(settings, objects), deadline))


async def environment_findings(config: Config, envs: Mapping[str, Env]) -> list[Finding]:
    """The checks that need no model."""
    findings = []
    for settings, (name, env) in zip(config.env, envs.items(), strict=True):
        found = [
            *missing_tasks(env, trained=bool(settings.weight), evaluated=bool(config.eval.every)),
            *duplicates(env),
            *overlap(env, _trained(config, envs)),
            *await _reward_findings(env, config.rollout.max_tokens, PROBE_SECONDS / len(envs)),
        ]
        findings += [
            replace(each, env=name, known=KNOWN_WEAKNESSES.get((settings.name, each.kind), "")) for each in found
        ]
    return findings


async def _report(config: Config, envs: Mapping[str, Env], deadline: float) -> Report:
    log.info("Checking the tasks and the rewards.")
    findings = await environment_findings(config, envs)
    log.info("Sampling a few groups from %s.", config.model)

    with gc_paused():  # torch takes seconds to import
        from strop.commands.check.model import model_findings

    return Report(findings + await model_findings(config, envs, _trained(config, envs), deadline))


async def _reward_findings(env: Env, max_tokens: int, seconds: float) -> list[Finding]:
    if isinstance(env, HarborEnv):
        return await solution_findings(env)
    if isinstance(env, GroupEnv):
        return [
            Finding(
                "rewards",
                "Gold answers and junk were not tried: this environment scores only rollouts of a real model.",
            )
        ]
    skipped = [reward for reward in env.rewards if is_judge(reward) or compares_rollouts(reward)]
    names = ", ".join(reward.name for reward in skipped)
    notes = [Finding("rewards", f"Gold answers and junk are not tried on judges and group rewards: {names}.")]
    notes = notes if skipped else []
    env = without_rewards(env, lambda reward: reward in skipped)
    if not env.rewards or not (tasks := shuffled_tasks(env, MAX_GOLDS)):
        return notes
    probe = Probe(env, max_tokens, time.monotonic() + seconds, math.inf if is_built_in(env) else GOLD_CALLS)
    golds = await try_golds(probe, tasks)
    probe.deadline = time.monotonic() + seconds
    probe.max_rollouts += JUNK_CALLS
    junk = await junk_findings(probe, tasks, golds)
    return [*notes, *gold_findings(golds, len(env.tasks) + len(env.eval_tasks)), *junk]


def _trained(config: Config, envs: Mapping[str, Env]) -> dict[str, Env]:
    weights = (settings.weight for settings in config.env)
    return {name: env for weight, (name, env) in zip(weights, envs.items(), strict=True) if weight and env.tasks}


def duplicates(env: Env) -> Iterator[Finding]:
    for side, tasks in (("training", env.tasks), ("evaluation", env.eval_tasks)):
        first: dict[Hashable, int] = {}
        pairs = [
            (first[key], index) for index, key in enumerate(_keys(env, tasks)) if first.setdefault(key, index) != index
        ]
        if pairs:
            examples = [
                f"{_source_and_prompt(tasks, later)} repeats {_source(tasks, earlier)}"
                + (", with another answer" if repr(tasks[earlier].answer) != repr(tasks[later].answer) else "")
                for earlier, later in pairs
            ]
            yield Finding(
                "duplicates",
                f"The {side} tasks hold {counted(len(pairs), 'duplicate prompt')}: {first_few(examples)}.",
                "Keep one of each. A repeated task counts several times, and two answers contradict each other.",
            )
        if len(tasks) > MAX_COMPARED_TASKS:
            yield Finding(
                "tasks", f"Only the first {MAX_COMPARED_TASKS:,} of {len(tasks):,} {side} tasks were compared."
            )


def overlap(env: Env, trained: Mapping[str, Env]) -> Iterator[Finding]:
    """Report evaluation tasks that this or another environment trains on."""
    unseen = {key: index for index, key in enumerate(_keys(env, env.eval_tasks))}
    for name, other in trained.items() if unseen else ():
        seen = {unseen[key]: index for index, key in enumerate(_keys(other, other.tasks)) if key in unseen}
        if seen:
            examples = [
                f"{_source_and_prompt(env.eval_tasks, ours)} is {_source(other.tasks, seen[ours])}" for ours in seen
            ]
            yield Finding(
                "overlap",
                f'{len(seen):,} of {len(env.eval_tasks):,} evaluation tasks are also training tasks of "{name}": '
                f"{first_few(examples)} there.",
                "Remove them from one of the two, or evaluation will measure what the model has memorised.",
            )


def missing_tasks(env: Env, *, trained: bool, evaluated: bool) -> Iterator[Finding]:
    if trained and not env.tasks:
        yield Finding("tasks", "There are no training tasks.", "Give it some, or set weight = 0 to only evaluate it.")
    else:
        warning = " No evaluation will show whether the model improves." if evaluated and not env.eval_tasks else ""
        yield Finding("tasks", f"{len(env.tasks):,} to train on and {len(env.eval_tasks):,} to evaluate on.{warning}")


def _keys(env: Env, tasks: Sequence[Task]) -> Iterator[Hashable]:
    """Keys for finding duplicates. Multi-turn tasks may share an opening prompt, so they are compared by task id."""
    return map(_prompt_key if is_single_turn(env) else lambda task: task.id, islice(tasks, MAX_COMPARED_TASKS))


def _prompt_key(task: Task) -> Hashable:
    messages = as_messages(task.prompt)
    texts = [*(message.content for message in messages), *image_keys(messages)]
    return hash(tuple(" ".join(text.split()) for text in texts))


def _source(tasks: Sequence[Task], index: int) -> str:
    return tasks[index].source or f"task {index}"


def _source_and_prompt(tasks: Sequence[Task], index: int) -> str:
    messages = as_messages(tasks[index].prompt)
    return f"{_source(tasks, index)} ({quoted(messages[-1].content if messages else '')})"
