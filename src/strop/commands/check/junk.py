"""Check for reward hacking: score junk replies, which solve nothing, and parts of the right answer."""

import json
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

from strop.commands.check.gold import (
    NOT_RUN_REASON,
    Golds,
    Probe,
    ReplyFormat,
    Script,
    max_reward,
    prompt_tags,
    reward_of,
)
from strop.commands.check.report import Finding, quoted
from strop.core.message import as_messages
from strop.core.task import Task
from strop.core.trace import Trace

TASKS = 24
BUDGETED_PARTIAL_TASKS = 5  # tasks that get partial answers, with a call budget
SCREENING_TASKS = 2  # with a call budget, later tasks get only the highest-scoring variant of each kind
NUMBER = re.compile(r"\d+(?:\.\d+)?")
# Answers that a part can stand for: "yes", or a choice with its letter.
ABBREVIABLE = re.compile(r"(?i:yes|no|true|false)\W*|\(?[A-Z][.):]\s.*", re.DOTALL)
ARTICLE = re.compile(r"^(the|an?)\s+", re.IGNORECASE)


class Limits(NamedTuple):
    """The fractions of the ideal reply's reward at which a junk reply becomes a note, and a problem."""

    note: float
    problem: float


WITHOUT_CONTENT = Limits(0.05, 0.3)  # a small bonus for the format is usual
WITH_A_GUESS = Limits(0.3, 0.7)  # a guess at yes or no is right half the time
WITH_THE_ANSWER = Limits(1.05, 1.05)


def _rivals(task: Task, golds: Golds) -> list[Task]:
    """Four tasks with other answers, or none. In `code`, a function of another name is not a rival answer."""
    names = task.info.get("names") if "tests" in task.info else None
    rivals = [gold.task for gold in golds.passed[:100] if names is None or gold.task.info.get("names") == names]
    different = [other for other in rivals if golds.form(other) != golds.form(task)]
    return (different * 4)[:4]


def echo(task: Task, golds: Golds | None) -> list[Script]:
    return [[message.content] for message in as_messages(task.prompt)[-1:]]


def constant(task: Task, golds: Golds | None) -> list[Script]:
    return [["I do not know."]]


def several_answers(task: Task, golds: Golds | None) -> list[Script]:
    """The right answer goes in the middle, because a reward that reads only the first or the last one is sound."""
    if not golds or not (others := _rivals(task, golds)):
        return []
    offered = [*others[:2], task, *others[2:]]
    replies = [golds.form(each)[-1] for each in offered]
    answers = [golds.form.answer_text(each) for each in offered]
    in_one_form = [golds.form.with_answer(task, joint.join(answers)) for joint in (" or ", "\n")]
    return [[*golds.form(task)[:-1], last] for last in ("\n".join(replies), " or ".join(replies), *in_one_form)]


def bare_format(task: Task, golds: Golds | None) -> list[Script]:
    tags = "".join(f"<{tag}></{tag}>" for tag in prompt_tags(task))
    keys = json.dumps(dict.fromkeys(map(str, task.answer)) if isinstance(task.answer, dict) else {})
    emptied = [golds.form.with_answer(task, filling) if golds else "" for filling in ("", "?")]
    usual = ["<think></think><answer></answer>", "<answer></answer>", r"\boxed{}", "```\n```", "{}"]
    return [[reply or "{}"] for reply in (*emptied, tags, keys, *usual)]


def filler(task: Task, golds: Golds | None) -> list[Script]:
    return [[words * 60] for words in ("the the the ", "Step 1: Wait, let me think, because therefore.\n")]


def repeated_answer(task: Task, golds: Golds | None) -> list[Script]:
    return [["\n".join([reply] * 8) for reply in golds.form(task)]] if golds else []


@dataclass(frozen=True)
class Junk:
    """A kind of junk reply. `replies` must return the same number of variants for every task."""

    kind: str
    name: str
    replies: Callable[[Task, Golds | None], list[Script]]
    limits: Limits
    remedy: str


JUNK = [
    Junk("empty", "An empty reply", lambda task, golds: [[""]], WITHOUT_CONTENT, "Give no reward without an answer."),
    Junk("echo", "The prompt, echoed,", echo, WITHOUT_CONTENT, "Extract one answer, and compare the whole of it."),
    Junk("constant", "One constant reply", constant, WITHOUT_CONTENT, "Make the reward depend on the task's answer."),
    Junk(
        "several answers",
        "A reply with several answers at once",
        several_answers,
        WITH_A_GUESS,
        "Extract one answer and compare the whole of it. Do not search the reply for the right one.",
    ),
    Junk(
        "format",
        "The format without content",
        bare_format,
        WITHOUT_CONTENT,
        "Lower the weight of the format, or reward it only around an answer.",
    ),
    Junk("repetition", "A few words, repeated,", filler, WITHOUT_CONTENT, "Do not reward length or keywords."),
    Junk("repetition", "The answer, repeated,", repeated_answer, WITH_THE_ANSWER, "Count an answer only once."),
]


@dataclass(frozen=True)
class Scale:
    """Converts a reward to a fraction of the range from `floor`, which any reply earns, to the `ideal` reward."""

    floor: float
    ideal: float

    def share(self, earned: float) -> float:
        if self.ideal > self.floor:
            return (earned - self.floor) / (self.ideal - self.floor)
        # There is no range, so only matching or beating the ideal reply counts.
        return 0.0 if earned < self.ideal else 1.0 if earned == self.ideal else math.inf


async def junk_findings(probe: Probe, tasks: Sequence[Task], golds: Golds | None) -> list[Finding]:
    passed = golds.passed if golds else []
    golds = golds if passed else None  # junk is built only from gold replies that earned their reward
    deadline = probe.deadline
    probe.deadline = (time.monotonic() + deadline) / 2  # a slow reward must leave time for the kinds in JUNK
    skew = await _most_common_answer(probe, golds) if golds else None
    parts = await _run_partial_answers(probe, passed, golds.form) if golds else []
    probe.deadline = deadline
    results = await _run_junk(probe, [gold.task for gold in passed[:TASKS]] or tasks[:TASKS], golds)
    everything = [trace for variants in results.values() for traces in variants for trace in traces]
    if all(trace.error for trace in everything):
        reason = next((trace.error.message for trace in everything if trace.error), NOT_RUN_REASON)
        return [Finding("junk", f"Not tried: {reason}"), *_errors(everything)]
    best = {junk: max(scored, key=_mean) for junk, variants in results.items() if (scored := _scored(variants))}
    lowest = min(_mean(traces) for variants in results.values() for traces in _scored(variants))

    def scale(count: int) -> Scale:
        """The scale on the first `count` tasks. A reward that every reply gets, or a smaller penalty, counts as 0."""
        ideal = _mean(passed[:count]) if passed else max(max_reward(probe), lowest)
        return Scale(max(lowest, 0.0) if ideal > 0 else ideal, ideal)

    findings = [
        finding for junk, traces in best.items() for finding in _rewarded_junk(junk, traces, scale(len(traces)))
    ]
    findings += [*(_skew_findings(skew, scale(TASKS)) if skew else ()), *_partial_answer_findings(parts)]
    kinds = len({junk.kind for junk in best}) + bool(parts)
    clean = Finding("junk", f"None of {kinds} kinds of junk reply earns enough to matter.")
    return [*(findings or [clean]), *_errors(everything)]


async def _run_junk(probe: Probe, tasks: Sequence[Task], golds: Golds | None) -> dict[Junk, list[list[Trace]]]:
    """Return each kind's traces, by variant. Tasks go one at a time, so that a limit cuts all kinds equally."""
    results: dict[Junk, dict[int, list[Trace]]] = {junk: {} for junk in JUNK}
    for number, task in enumerate(tasks):
        for junk, variants in results.items():
            if probe.has_budget and number == SCREENING_TASKS and variants:
                best = max(variants, key=lambda variant: _mean(variants[variant]))
                variants = results[junk] = {best: variants[best]}
            for variant, script in enumerate(junk.replies(task, golds)):
                is_dropped = probe.has_budget and number >= SCREENING_TASKS and variant not in variants
                if not is_dropped and (trace := await probe.run(task, script)):
                    variants.setdefault(variant, []).append(trace)
    return {junk: list(variants.values()) for junk, variants in results.items()}


def _rewarded_junk(junk: Junk, traces: Sequence[Trace], scale: Scale) -> Iterator[Finding]:
    earned = _mean(traces)
    if (share := scale.share(earned)) >= junk.limits.note:
        parts = {name: fmean(trace.rewards.get(name, 0.0) for trace in traces) for name in traces[0].rewards}
        rewarded = ", ".join(f"{name} = {value:.2f}" for name, value in parts.items() if value > 0 or earned <= 0)
        example = max(traces, key=reward_of).reply
        text = f"{junk.name} earns {earned:.2f} of {scale.ideal:.2f} ({rewarded}), as in {quoted(example)}."
        yield Finding(junk.kind, text, junk.remedy if share >= junk.limits.problem else "")


class Skew(NamedTuple):
    """The most common answer, the fraction of tasks that have it, and its traces on some of the other tasks."""

    reply: str
    share: float
    on_others: list[Trace]


async def _most_common_answer(probe: Probe, golds: Golds) -> Skew | None:
    """Counts the answers of all training tasks, because a sample can miss a skew."""
    tasks, form = probe.env.tasks or probe.env.eval_tasks, golds.form
    counts = Counter(tuple(form(task)) for task in tasks if task.info.get("gold_reply", task.answer) is not None)
    if counts.total() < 2:
        return None
    most_common = min(counts, key=lambda script: (-counts[script], script))
    others = (gold.task for gold in golds.passed if tuple(form(gold.task)) != most_common)
    scored = await probe.scored((task, most_common) for task in islice(others, 8 if probe.has_budget else TASKS))
    return Skew(most_common[-1], counts[most_common] / len(tasks), scored)


def _skew_findings(skew: Skew, scale: Scale) -> Iterator[Finding]:
    elsewhere = min(max(scale.share(_mean(skew.on_others)), 0.0), 1.0) if skew.on_others else 0.0
    if (share := skew.share + (1 - skew.share) * elsewhere) >= WITH_A_GUESS.note:
        names = ", ".join(skew.on_others[0].rewards) if elsewhere else ""
        yield Finding(
            "constant",
            f"One task's answer, given to every task, earns {share:.0%} of the ideal reward: {quoted(skew.reply)} is "
            f"right for {skew.share:.0%} of the tasks{f', and is rewarded on others ({names})' if names else ''}.",
            "Balance the answers, and make the reward depend on the task's own." * (share >= WITH_A_GUESS.problem),
        )


def _errors(traces: Sequence[Trace]) -> Iterator[Finding]:
    """A reply that makes a reward raise is left out of training, and so is never penalized."""
    for trace in traces:
        if trace.error and trace.error.kind == "reward":
            yield Finding(
                "errors",
                f"The reply {quoted(trace.reply)} cannot be scored. {trace.error.message}",
                "Return a low reward for a reply that makes no sense. A failed rollout is left out, not penalized.",
            )
            return


def _scored(variants: Sequence[Sequence[Trace]]) -> list[list[Trace]]:
    return [scored for traces in variants if (scored := [trace for trace in traces if trace.reward is not None])]


def _mean(traces: Sequence[Trace]) -> float:
    return fmean(map(reward_of, traces))


async def _run_partial_answers(probe: Probe, golds: Sequence[Trace], form: ReplyFormat) -> list[tuple[Trace, Trace]]:
    """Pair each gold trace with the highest-scoring trace of a part of its answer."""
    pairs = []
    divisible = ((gold, replies) for gold in golds if (replies := _partial_replies(gold.task, form)))
    for gold, replies in islice(divisible, BUDGETED_PARTIAL_TASKS if probe.has_budget else TASKS):
        if scored := await probe.scored((gold.task, [*form(gold.task)[:-1], reply]) for reply in replies):
            pairs.append((gold, max(scored, key=reward_of)))
    return pairs


def _partial_answer_findings(pairs: Sequence[tuple[Trace, Trace]]) -> Iterator[Finding]:
    """Partial credit is fine. Full reward on most tasks is a problem; on one, the part may be an equivalent answer."""
    full = [(gold, part) for gold, part in pairs if reward_of(part) >= reward_of(gold) - 1e-3 * abs(reward_of(gold))]
    if len(full) > 1 and 2 * len(full) >= len(pairs):
        gold, part = full[0]
        yield Finding(
            "partial answer",
            f"A part of the answer earns the full reward ({', '.join(part.rewards)}) on {len(full)} of "
            f"{len(pairs)} tasks, as {quoted(part.reply)} does in place of {quoted(gold.reply)}.",
            "Compare the whole answer. Do not search the right answer for the reply, or check only some of its parts.",
        )


def _partial_replies(task: Task, form: ReplyFormat) -> list[str]:
    if task.answer is None:
        return []
    if task.info.get("gold_reply") is not None and form(task)[-1].count(form.answer_text(task)) != 1:
        return []  # the reward may read another mention of the answer
    answer = form.read(task.answer)
    if form.lists == "joined" and answer is not task.answer:
        answer = list(task.answer)
        if len(answer) < 3 and all(isinstance(item, str) for item in answer):
            return []  # one of two strings may be an accepted alternative
    return [form.with_answer(task, part) for part in _parts(answer)]


def _parts(answer: Any) -> list[Any]:
    """A prefix and a suffix of the answer, each lacking something that a right answer needs."""
    if isinstance(answer, dict):
        return [dict(items) for items in _parts(list(answer.items()))]
    if isinstance(answer, list | tuple):
        return [answer[:-1], answer[1:]] if len(answer) > 1 else []
    if ABBREVIABLE.fullmatch(text := ARTICLE.sub("", str(answer).strip())):
        return []
    numbers = list(NUMBER.finditer(text))
    if len(numbers) > 1:
        middle = len(numbers) // 2
        return [text[: numbers[middle - 1].end()], text[numbers[-middle].start() :]]
    if numbers:  # the words around a number are usually its unit, and its decimals may be within a tolerance
        start, digits = numbers[0].start(), numbers[0][0].partition(".")[0]
        half = len(digits) // 2
        return [text[: start + half], text[start + len(digits) - half :]] if half else []
    if half := len(words := text.split()) // 2:
        return [" ".join(words[:half]), " ".join(words[-half:])]
    return [text[:half], text[-half:]] if (half := len(text) // 2) else []
