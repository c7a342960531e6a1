"""Find the reply that a task's answer calls for, and check that it earns the reward."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from strop.core.task import Task, jsonable, label_of
from strop.core.trace import Trace
from strop.envs.env import toolbox_of
from strop.run.check.findings import Finding, counted, quoted, some
from strop.run.check.probe import UNPLAYED, Probe, Script, is_single_turn

Form = Callable[[Task], Script]

TASKS_TO_CHOOSE_A_FORM = 4
TAG = re.compile(r"<([A-Za-z]\w{0,60})>")


@dataclass
class Golds:
    """What the ideal replies earned. `is_guess` says that no form was found, so that failures mean nothing."""

    form: Form
    passed: list[Trace] = field(default_factory=list)
    failed: list[Trace] = field(default_factory=list)
    is_guess: bool = False


def answer_text(task: Task) -> str:
    structured = isinstance(task.answer, dict | list | tuple)
    return json.dumps(task.answer, default=jsonable, ensure_ascii=False) if structured else str(task.answer)


def prompt_tags(task: Task) -> list[str]:
    """The tags that the prompt names, in which it probably wants the answer."""
    return list(dict.fromkeys(tag for message in task.messages for tag in TAG.findall(message.content)))[:8]


async def try_golds(probe: Probe, tasks: Sequence[Task]) -> Golds | None:
    """None if no task says what its ideal reply is."""
    if not (tasks := [task for task in tasks if task.info.get("gold_reply", task.answer) is not None]):
        return None
    golds = Golds(await _best_form(probe, tasks[:TASKS_TO_CHOOSE_A_FORM]))
    traces = []
    for task in tasks:
        if (trace := await probe.play(task, golds.form(task))) is None:
            break
        traces.append(trace)
    full = max([min(1.0, top_weight(probe)), *(trace.reward for trace in traces if trace.reward is not None)])
    # Time for a second look at those that fell short, which may be all of them.
    probe = replace(probe, deadline=probe.deadline + 2)
    for trace in traces:
        if (fails := await _fails(probe, golds.form, trace, tasks, full)) is not None:
            (golds.failed if fails else golds.passed).append(trace)
    short = sum((trace.reward or 0.0) < min(1.0, top_weight(probe)) - 1e-9 for trace in traces)
    golds.is_guess = 2 * short > len(traces) and not _reply_is_plain(probe, tasks[0])
    return golds


def failing_golds(golds: Golds | None, task_count: int) -> Iterator[Finding]:
    if golds is None or golds.is_guess:
        yield Finding("gold", 'Not tried: the ideal replies are not known. Give them in Task.info["gold_reply"].')
    elif golds.failed:
        examples = [f"{label_of(trace.task)}: {quoted(trace.reply)} {_result(trace)}" for trace in golds.failed]
        tried = len(golds.failed) + len(golds.passed)
        yield Finding(
            "gold",
            f"{len(golds.failed):,} of {counted(tried, 'gold answer')} fail their own reward: {some(examples)}.",
            'Fix the answer or the reward. If the ideal reply has another form, put it in Task.info["gold_reply"].',
        )
    elif golds.passed:
        earned = fmean(trace.reward or 0.0 for trace in golds.passed)
        yield Finding(
            "gold", f"Tried on {len(golds.passed):,} of {task_count:,} tasks. All pass, earning {earned:.2f}."
        )
    else:
        yield Finding("gold", f"Not tried: {UNPLAYED}")


def top_weight(probe: Probe) -> float:
    """The best reward, if each of its parts is at most 1."""
    return sum(reward.weight for reward in probe.env.rewards if reward.weight > 0)


async def _best_form(probe: Probe, tasks: Sequence[Task]) -> Form:
    if all("gold_reply" in task.info for task in tasks):
        return FORMS[0]
    totals = []
    for form in FORMS:
        traces = [await probe.play(task, form(task)) for task in tasks]
        rewards = [trace.reward for trace in traces if trace and trace.reward is not None]
        totals.append((len(rewards), sum(rewards)))
    return FORMS[totals.index(max(totals))]


async def _fails(probe: Probe, form: Form, gold: Trace, tasks: Sequence[Task], full: float) -> bool | None:
    """Whether the gold does no better than another task's, as tasks need not all pay alike. None if time ran out."""
    if gold.reward is None or gold.reward >= full - 1e-9:
        return gold.reward is None
    script = form(gold.task)
    other = next((found for task in tasks[:50] if (found := form(task)) != script), [""])
    if (wrong := await probe.play(gold.task, other)) is None:
        return None
    return gold.reward <= (wrong.reward or 0.0)


def _reply_is_plain(probe: Probe, task: Task) -> bool:
    """Whether we can be sure of the ideal reply. A game's moves, or code that passes tests, cannot be guessed."""
    one_reply = is_single_turn(probe.env) and not toolbox_of(probe.env)
    return "gold_reply" in task.info or (one_reply and isinstance(task.answer, str | int | float))


def _result(trace: Trace) -> str:
    if trace.error:
        return f"is an error. {trace.error.message.rstrip('.')}"
    return "earns " + ", ".join(f"{name} = {value:.3g}" for name, value in trace.rewards.items())


def _form(write: Callable[[Task], str]) -> Form:
    def script(task: Task) -> Script:
        given = task.info.get("gold_reply")
        if given is None:
            return [write(task)]
        return [str(reply) for reply in given] if isinstance(given, list | tuple) and given else [str(given)]

    return script


def _filled(pattern: str) -> Form:
    return _form(lambda task: pattern % answer_text(task))


def _in_prompt_tags(task: Task) -> str:
    *before, last = prompt_tags(task) or ["answer"]
    return "".join(f"<{tag}>Let me see.</{tag}>\n" for tag in before) + f"<{last}>{answer_text(task)}</{last}>"


FORMS = [
    _filled("%s"),
    _filled(r"\boxed{%s}"),
    _filled("<answer>%s</answer>"),
    _form(_in_prompt_tags),
    _filled("#### %s"),
    _filled("Answer: %s"),
    _filled("The answer is %s"),
    _filled("Final answer: %s"),
    _filled("<think>Let me see.</think>\n<answer>%s</answer>"),
    _filled("<think>Let me see.</think>\n<answer>\\boxed{%s}</answer>"),
    _filled("<think>Let me see.</think>\n\\boxed{%s}"),
    _filled("```python\n%s\n```"),
    _filled("```json\n%s\n```"),
    _form(lambda task: json.dumps({"answer": task.answer}, default=jsonable)),
    _form(lambda task: str(next(iter(task.answer), "") if isinstance(task.answer, list | tuple | set) else "")),
]
