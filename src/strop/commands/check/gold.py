"""Check that gold answers earn their reward, by running rollouts with scripted replies instead of a model.

For Harbor, whose tasks have no gold reply, run each task's own solution, and an agent that does nothing.
"""

import hashlib
import heapq
import json
import logging
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any, Literal

from strop.chat.chat import Chat, NoBaseUrl
from strop.chat.formats import ToolSchemas
from strop.chat.text_backend import Response, TextBackend
from strop.commands.check.report import Finding, counted, first_few, quoted
from strop.core.concurrency import for_each
from strop.core.errors import RolloutError, RolloutTimeout, UsageError
from strop.core.message import Message, as_messages
from strop.core.sampler import SamplingParams
from strop.core.task import Task, jsonable, label_of, stored_prompt
from strop.core.trace import Trace
from strop.envs.env import Env, GroupEnv, run_rollout, toolbox_of
from strop.envs.harbor.agent import Shell, bash, format_result
from strop.envs.harbor.env import HarborEnv
from strop.envs.harbor.episode import Agent, do_nothing, training_reward
from strop.envs.harbor.task import HarborTask, Step

log = logging.getLogger("strop")

ListReading = Literal["json", "joined", "first", "math"]
Script = Sequence[str]
"""A reply for each turn. The last reply repeats until the episode ends."""

MAX_TURNS = 100
CHARACTERS_PER_TOKEN = 4  # estimates token counts for length rewards
GRACE_SECONDS = 3
BUILT_IN_MODULES = ("strop.envs.", "strop.rewards.named")
NOT_RUN_REASON = "the environment is too slow, or it uses chat.base_url(), which needs a model."
TASKS_TO_CHOOSE_FORMAT = 4
BUDGETED_GOLDS = 64  # with a call budget: leaves calls for choosing the format and for `_fails`
TAG = re.compile(r"<([A-Za-z]\w{0,60})>")
TASKS_AT_ONCE = 4
SOLVE = "exec 2>&1; /solution/solve.sh"
REMEDIES = {
    "solution": "Fix the task, or leave it out with exclude. A model is unlikely to pass where the solution fails.",
    "doing nothing": "Fix the tests, or leave the task out with exclude. They must score 0 where no work was done.",
}


@dataclass
class Probe:
    """Runs and caches scripted rollouts, until `deadline` (a `time.monotonic` value) or `max_rollouts` is reached."""

    env: Env
    max_tokens: int
    deadline: float
    max_rollouts: float = math.inf
    _traces: dict[tuple[int, tuple[str, ...]], Trace | None] = field(default_factory=dict)

    @property
    def has_budget(self) -> bool:
        return self.max_rollouts < math.inf

    async def run(self, task: Task, script: Script) -> Trace | None:
        """Return the scored trace, or None if a limit is reached or the environment needs a real model."""
        if (key := (id(task), tuple(script))) not in self._traces:
            if len(self._traces) >= self.max_rollouts or time.monotonic() >= self.deadline:
                return None
            self._traces[key] = await self._rollout(task, script)
        return self._traces[key]

    async def scored(self, rollouts: Iterable[tuple[Task, Script]]) -> list[Trace]:
        """Run several rollouts, and keep the traces that got a reward."""
        traces = [await self.run(task, script) for task, script in rollouts]
        return [trace for trace in traces if trace and trace.reward is not None]

    async def _rollout(self, task: Task, script: Script) -> Trace | None:
        turn = 0

        async def respond(messages: Sequence[Message], tools: ToolSchemas, params: SamplingParams) -> Response:
            nonlocal turn
            if (turn := turn + 1) > MAX_TURNS:
                raise RolloutError(f"The episode had not ended after {MAX_TURNS} turns. Set max_turns.")
            text = script[min(turn, len(script)) - 1]
            return Response(text, tokens=min(len(text) // CHARACTERS_PER_TOKEN + 1, self.max_tokens))

        chat = Chat(task, TextBackend(respond), SamplingParams(self.max_tokens))
        trace = await run_rollout(self.env, chat, self.deadline - time.monotonic() + GRACE_SECONDS)
        return None if trace.error and trace.error.kind in (RolloutTimeout.kind, NoBaseUrl.kind) else trace


def is_single_turn(env: Env) -> bool:
    """Whether the environment uses the default rollout, which only sends the task's prompt."""
    return bool(env.rewards) and env.rollout is Env(rewards=env.rewards).rollout


def is_built_in(env: Env) -> bool:
    """Whether only strop's own graders run. Any other reward or rollout may call a paid service."""
    if isinstance(env, GroupEnv):  # Harbor's tests and verifiers' rubrics are other people's code
        return False
    functions = [getattr(fn, "func", fn) for fn in (env.rollout, *(reward.fn for reward in env.rewards))]
    return all(str(getattr(fn, "__module__", "")).startswith(BUILT_IN_MODULES) for fn in functions)


def shuffled_tasks(env: Env, limit: int) -> list[Task]:
    """Up to `limit` training and evaluation tasks, in a pseudo-random order that does not depend on row order."""

    def rank(task: Task) -> bytes:
        content = repr((stored_prompt(task), task.answer))
        return hashlib.blake2b(content.encode(errors="replace"), digest_size=8).digest()

    return heapq.nsmallest(limit, [*env.tasks, *env.eval_tasks], key=rank)


@dataclass(frozen=True)
class ReplyFormat:
    """How to write an answer as a reply: `wrap` adds the text around it, and `lists` says how to write a list.

    A list is written as "json", "joined" by commas, or as its "first" item because any item is accepted.
    "math" reads it as the math grader does: strings are alternatives, and numbers are parts of one answer.
    """

    wrap: Callable[[Task, Any], str]
    lists: ListReading

    def __call__(self, task: Task) -> Script:
        """The task's ideal reply for each turn."""
        given = task.info.get("gold_reply")
        if given is None:
            return [self.wrap(task, self.read(task.answer))]
        return [str(reply) for reply in given] if isinstance(given, list | tuple) and given else [str(given)]

    def read(self, answer: Any) -> Any:
        if self.lists == "json" or not _is_list(answer):
            return answer
        items = sorted(answer, key=str) if isinstance(answer, set | frozenset) else answer
        if self.lists == "first" or (self.lists == "math" and all(isinstance(item, str) for item in items)):
            return items[0]
        return ", ".join(map(str, items))

    def answer_text(self, task: Task) -> str:
        return text_of(self.read(task.answer))

    def with_answer(self, task: Task, answer: Any) -> str:
        """The ideal last reply with `answer` substituted, or "" if the task's `gold_reply` lacks its answer."""
        if task.info.get("gold_reply") is None:
            return self.wrap(task, self.read(answer))
        before, found, after = self(task)[-1].rpartition(self.answer_text(task) or "\0")
        return before + text_of(self.read(answer)) + after if found else ""


@dataclass(frozen=True)
class Golds:
    """The format of the ideal replies, and their traces, split by whether they earned their reward."""

    form: ReplyFormat
    passed: list[Trace]
    failed: list[Trace]


def reward_of(trace: Trace) -> float:
    return trace.reward or 0.0


def text_of(answer: Any) -> str:
    structured = isinstance(answer, dict | list | tuple)
    return json.dumps(answer, default=jsonable, ensure_ascii=False) if structured else str(answer)


def prompt_tags(task: Task) -> list[str]:
    """The XML tags that the prompt mentions. The answer probably belongs in one of them."""
    return list(dict.fromkeys(tag for message in as_messages(task.prompt) for tag in TAG.findall(message.content)))[:8]


async def try_golds(probe: Probe, tasks: Sequence[Task]) -> Golds | None:
    """Score each task's ideal reply. Returns None if the tasks have no answers, or the reply format is not found."""
    if not (tasks := [task for task in tasks if task.info.get("gold_reply", task.answer) is not None]):
        return None
    form = await _best_format(probe, tasks)
    is_form_uncertain = time.monotonic() >= probe.deadline
    traces = []
    for task in tasks[: BUDGETED_GOLDS if probe.has_budget else None]:
        if (trace := await probe.run(task, form(task))) is None:
            break
        traces.append(trace)
    full = max([min(1.0, max_reward(probe)), *(trace.reward for trace in traces if trace.reward is not None)])
    # Allow time for `_fails` to recheck the golds below the full reward, which may be all of them.
    probe.deadline += 2
    worst_first = sorted(traces, key=reward_of)
    fails = {id(trace): await _fails(probe, form, trace, tasks, full) for trace in worst_first}
    short = sum(reward_of(trace) < min(1.0, max_reward(probe)) - 1e-9 for trace in traces)
    if 2 * short > len(traces) and (is_form_uncertain or not _is_reply_known(probe, tasks[0])):
        return None  # the format is only a guess, so the failures mean nothing
    passed = [trace for trace in traces if fails[id(trace)] is False]
    return Golds(form, passed, [trace for trace in traces if fails[id(trace)]])


def gold_findings(golds: Golds | None, task_count: int) -> Iterator[Finding]:
    if golds is None:
        yield Finding("gold", 'Not tried: the ideal replies are not known. Give them in Task.info["gold_reply"].')
    elif golds.failed:
        examples = [f"{label_of(trace.task)}: {quoted(trace.reply)} {_result(trace)}" for trace in golds.failed]
        tried = len(golds.failed) + len(golds.passed)
        yield Finding(
            "gold",
            f"{len(golds.failed):,} of {counted(tried, 'gold answer')} fail their own reward: {first_few(examples)}.",
            'Fix the answer or the reward. If the ideal reply has another form, put it in Task.info["gold_reply"].',
        )
    elif golds.passed:
        earned = fmean(map(reward_of, golds.passed))
        yield Finding(
            "gold", f"Tried on {len(golds.passed):,} of {task_count:,} tasks. All pass, earning {earned:.2f}."
        )
    else:
        yield Finding("gold", f"Not tried: {NOT_RUN_REASON}")


def max_reward(probe: Probe) -> float:
    """The highest total reward, assuming that each reward function returns at most 1."""
    return sum(reward.weight for reward in probe.env.rewards if reward.weight > 0)


async def _best_format(probe: Probe, tasks: Sequence[Task]) -> ReplyFormat:
    """Find the reply format that scores highest on a few tasks, including one with a list answer if there is any."""
    unknown = [task for task in tasks if task.info.get("gold_reply") is None]
    with_list = [task for task in unknown if _is_list(task.answer)][:1]
    readings: tuple[ListReading, ...]
    if probe.has_budget:
        chosen, readings = with_list or unknown[:2], ("json", "joined", "first")
    else:
        chosen, readings = with_list + unknown[:TASKS_TO_CHOOSE_FORMAT], ("math", "json", "first")
    forms = [ReplyFormat(wrap, lists) for lists in readings for wrap in WRAPPERS]
    totals = []
    for form in forms:
        traces = await probe.scored((task, form(task)) for task in chosen)
        totals.append((len(traces), sum(map(reward_of, traces))))
    return forms[totals.index(max(totals))]


def _is_list(answer: Any) -> bool:
    return isinstance(answer, list | tuple | set | frozenset) and bool(answer)


async def _fails(probe: Probe, form: ReplyFormat, gold: Trace, tasks: Sequence[Task], full: float) -> bool | None:
    """A gold below the `full` reward fails only if another task's answer scores as well. None if a limit is reached."""
    if gold.reward is None or gold.reward >= full - 1e-9:
        return gold.reward is None
    script = form(gold.task)
    other = next((found for task in tasks[:50] if (found := form(task)) != script), [""])
    if (wrong := await probe.run(gold.task, other)) is None:
        return None
    return gold.reward <= reward_of(wrong)


def _is_reply_known(probe: Probe, task: Task) -> bool:
    """Whether the ideal reply follows from the task. A game's moves, or code that passes tests, do not."""
    one_reply = is_single_turn(probe.env) and not toolbox_of(probe.env)
    return "gold_reply" in task.info or (one_reply and isinstance(task.answer, str | int | float))


def _result(trace: Trace) -> str:
    if trace.error:
        return f"is an error. {trace.error.message.rstrip('.')}"
    return "earns " + ", ".join(f"{name} = {value:.3g}" for name, value in trace.rewards.items())


def _wrapper(pattern: str) -> Callable[[Task, Any], str]:
    return lambda task, answer: pattern % text_of(answer)


def _in_prompt_tags(task: Task, answer: Any) -> str:
    *before, last = prompt_tags(task) or ["answer"]
    return "".join(f"<{tag}>Let me see.</{tag}>\n" for tag in before) + f"<{last}>{text_of(answer)}</{last}>"


WRAPPERS: list[Callable[[Task, Any], str]] = [
    _wrapper("%s"),
    _wrapper(r"\boxed{%s}"),
    _wrapper("<answer>%s</answer>"),
    _in_prompt_tags,
    _wrapper("#### %s"),
    _wrapper("Answer: %s"),
    _wrapper("The answer is %s"),
    _wrapper("Final answer: %s"),
    _wrapper("<think>Let me see.</think>\n<answer>%s</answer>"),
    _wrapper("<think>Let me see.</think>\n<answer>\\boxed{%s}</answer>"),
    _wrapper("<think>Let me see.</think>\n\\boxed{%s}"),
    _wrapper("```python\n%s\n```"),
    _wrapper("```json\n%s\n```"),
    lambda task, answer: json.dumps({"answer": answer}, default=jsonable),
]


async def solution_findings(env: HarborEnv) -> list[Finding]:
    """Run every Harbor task with its solution and with no agent, under its own time limits."""
    tasks = list(env.by_name.values())
    unsolved = {task.name for task in tasks if not all(step.solution for step in task.steps)}
    failures: dict[str, list[str]] = defaultdict(list)

    async def run(task: HarborTask) -> None:
        agents: list[tuple[str, Agent, float]] = [("doing nothing", do_nothing, 0)]
        if task.name not in unsolved:
            agents.append(("solution", partial(_solve, env, task), 1))
        for kind, agent, wanted in agents:
            if outcome := await _mismatch(env, task, agent, wanted):
                failures[kind].append(f"{task.name}: {'the solution' if wanted else kind} {outcome}")

    log.info("Running %s, with and without their solutions.", counted(len(tasks), "task"))
    await for_each(tasks, run, TASKS_AT_ONCE)
    findings = [
        *_score_findings("solution", failures, len(tasks) - len(unsolved), 1),
        *_score_findings("doing nothing", failures, len(tasks), 0),
    ]
    if names := sorted(unsolved):
        findings.append(Finding("solution", f"Not tried where there is no solution/solve.sh: {first_few(names)}."))
    return findings


def _score_findings(kind: str, failures: dict[str, list[str]], tried: int, wanted: int) -> Iterator[Finding]:
    if failed := sorted(failures[kind]):
        listing = "\n      ".join(["", *failed])
        yield Finding(
            kind, f"It does not score {wanted} on {len(failed):,} of {counted(tried, 'task')}:{listing}", REMEDIES[kind]
        )
    elif tried:
        yield Finding(kind, f"Scores {wanted} on {'all ' * (tried > 1)}{counted(tried, 'task')}.")


async def _mismatch(env: HarborEnv, task: HarborTask, agent: Agent, wanted: float) -> str:
    """Describe how the agent missed the `wanted` score, or return "" if it got that score."""
    episode = env.episode(task)
    try:
        reward = training_reward(await episode.run(agent), env.reward_key)
    except (RolloutError, UsageError) as error:
        return f"is an error. {' '.join(str(error).split())}"
    if abs(reward - wanted) < 1e-9:
        return ""
    words = [f"scores {reward:g}."]
    for notes in episode.notes if wanted else ():
        if min(notes["scores"].values()) < 1:
            printed = f"It printed {quoted(notes['last_output'])}, and the tests {quoted(notes['tests_output'])}."
            words.append(f"Step {notes['step']}: " * bool(notes["step"]) + printed)
            if failure := notes.get("failure"):
                words.append(failure)
            if undone := notes.get("undone"):
                words.append(f"restore_system undid its changes to {first_few(undone)}.")
            break
    return " ".join(words)


async def _solve(env: HarborEnv, task: HarborTask, step: Step, shell: Shell) -> None:
    assert step.solution
    await shell.box.put("/solution", await env.sandboxes.archives.of(step.solution), replace=True)
    await shell.box.run("chmod +x /solution/solve.sh", seconds=60)
    variables = {"DEBIAN_FRONTEND": "noninteractive", **env.sandboxes.expand_env(task.config.solution.env)}
    result = await shell.box.run(bash(SOLVE), seconds=shell.seconds_left, env=variables, user=shell.user)
    shell.last_output = format_result(result, 400)
