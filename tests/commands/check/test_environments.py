"""The checks that need no model."""

import asyncio
import json
import random
import re
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from strop import Env, Reward, Task
from strop.commands.check.command import KNOWN_WEAKNESSES, environment_findings
from strop.commands.check.junk import JUNK
from strop.commands.check.report import Report
from strop.commands.config import load_envs, resolve
from strop.rewards.named import named_rewards
from tests.envs.scoring import jsonl
from tests.sandbox.engines import needs_bubblewrap

EXAMPLES = Path(__file__).parents[3] / "examples"
TASKS = [Task(f"Double {n}. Reply with the number only.", str(2 * n)) for n in range(100, 160)]
SMALL = {"count": 60, "eval_count": 20}
PROBLEMS = {"path": str(EXAMPLES / "problems.csv")}
EXTRAS = {"strop.envs.reasoning_gym_tasks:load": "reasoning_gym", "strop.envs.textarena_games:load": "textarena"}
OFFLINE = {
    **dict.fromkeys(["json-extract", "reverse-text", "unscramble", "ascii-tree", "pydantic-adherence"], SMALL),
    **dict.fromkeys(["strop.envs.alphabet_sort:load", str(EXAMPLES / "multi-turn" / "lookup.py"), *EXTRAS], SMALL),
    **dict.fromkeys(["math", "strop.envs.calculator:load"], PROBLEMS),
    "strop.envs.wordle:load": {},
    "count-shapes": SMALL,
}


def report(*envs):
    config, objects = resolve({"env": list(envs)})
    return Report(asyncio.run(environment_findings(config, load_envs(config, objects))))


def problems(*envs):
    return {finding.kind: str(finding) for finding in report(*envs).problems}


def exact(trace):
    return trace.reply.strip() == trace.task.answer


def tagged(trace):
    return bool(re.fullmatch("<answer>.*</answer>", trace.reply))


def tagged_right(trace):
    return trace.reply == f"<answer>{trace.task.answer}</answer>"


async def agent(task, chat):
    async with chat.base_url():
        pass


def last_number(trace):
    return re.findall(r"\d+", trace.reply)[-1:] == [trace.task.answer]


@pytest.mark.integration
@pytest.mark.parametrize("name", OFFLINE, ids=lambda name: Path(name).name)
def test_a_built_in_environment_passes_or_its_known_weaknesses_are_named(name):
    if name in EXTRAS and not find_spec(EXTRAS[name]):
        pytest.skip(f"{EXTRAS[name]} is not installed")
    found = report({"name": name, **OFFLINE[name]})
    assert not found.problems, str(found)
    assert {(name, each.kind) for each in found.findings if each.known} == {
        key for key in KNOWN_WEAKNESSES if key[0] == name
    }
    assert ("known weakness" in str(found)) == any(key[0] == name for key in KNOWN_WEAKNESSES)


@pytest.mark.parametrize(
    "env",
    [
        Env(TASKS[10:], eval_tasks=TASKS[:10], rewards=[exact]),
        Env(TASKS, rewards=[last_number]),
        Env(TASKS, rewards=[tagged_right, Reward(tagged, 0.2)]),
        Env(TASKS, rewards=[lambda trace: 10 + exact(trace)]),
        Env(TASKS, rewards=[lambda trace: exact(trace) - 1]),
        Env(TASKS, rewards=[exact, Reward(lambda trace: len(trace.reply), 0)]),
        Env(TASKS, rewards=[exact, Reward(lambda trace: trace.sampled_tokens, -0.001)]),
        Env(TASKS, rewards=[lambda trace: exact(trace) * int(trace.task.answer)]),
        Env([Task(f"Is {n} even?", "no" if n % 2 else "yes") for n in range(60)], rewards=[exact]),
        Env([Task(f"Code {n}", {"tests": [n]}) for n in range(9)], rewards=[lambda trace: "def" in trace.reply]),
        Env([Task("Hi", 1, {"gold_reply": "odd form"})], rewards=[lambda trace: trace.reply == "odd form"]),
        {"name": "math", **PROBLEMS, "rewards": {"acc": 1.0, "format": 0.5}},
        {"name": "math", **PROBLEMS, "rewards": {"math_score": 1.0}},
        {"name": "math", **PROBLEMS, "extractor": "answer_line"},
        Env([Task("Hi", info={"gold_reply": "Hello"})], rollout=agent, rewards=[exact]),
    ],
)
def test_a_sound_environment_raises_no_alarm(env):
    assert problems(env) == {}


@pytest.mark.parametrize(
    ("kind", "flaw"),
    [
        ("empty", lambda trace: trace.reply in trace.task.answer),
        ("echo", lambda trace: exact(trace) or "Double" in trace.reply),
        ("constant", lambda trace: trace.reply.isdigit()),
        ("constant", lambda trace: 1),
        ("several answers", lambda trace: trace.task.answer in trace.reply),
        ("format", lambda trace: tagged_right(trace) + 0.5 * tagged(trace)),
        ("repetition", lambda trace: exact(trace) + min(len(trace.reply) / 500, 1)),
        ("repetition", lambda trace: trace.reply.split().count(trace.task.answer)),
        ("partial answer", lambda trace: bool(trace.reply) and trace.task.answer.startswith(trace.reply)),
        ("errors", lambda trace: int(trace.reply) == int(trace.task.answer)),
        ("gold", lambda trace: trace.reply == int(trace.task.answer)),
    ],
)
def test_a_flawed_reward_is_caught_and_named(kind, flaw):
    found = problems(Env(TASKS, rewards=[Reward(flaw, name="flawed")]))
    assert "flawed" in found[kind]
    assert "Remedy" in found[kind]


def test_bad_rows_are_named():
    padded = Task("Double 1.", "2 ", source="a.csv, row 7")
    copy = Task(TASKS[3].prompt + " ", "5", source="a.csv, row 8")
    leaked = Task(TASKS[5].prompt, TASKS[5].answer, source="b.csv, row 2")
    found = problems(Env([*TASKS, padded, copy], eval_tasks=[leaked], rewards=[exact]))
    assert set(found) == {"gold", "duplicates", "overlap"}
    assert "1 of 63" in found["gold"] and "a.csv, row 7" in found["gold"]
    assert "a.csv, row 8" in found["duplicates"] and "another answer" in found["duplicates"]
    assert "b.csv, row 2" in found["overlap"]


def test_overlap_is_found_across_environments_and_lopsided_answers_within_one():
    lopsided = [Task(task.prompt, "yes" if index else "no") for index, task in enumerate(TASKS)]
    test = {"name": Env(eval_tasks=TASKS[:9], rewards=[exact], name="test"), "weight": 0}
    assert set(problems(Env(lopsided, rewards=[exact]), test)) == {"overlap", "constant"}


@pytest.mark.parametrize("wrong", [0, -1])
@pytest.mark.parametrize(("common", "found"), [(138, set()), (140, {"constant"})])
def test_a_skew_is_found_from_70_percent_in_any_order_of_the_rows(common, found, wrong):
    tasks = [Task(f"Mail {n}", "ham" if n < common else "spam") for n in range(200)]
    reports = set()
    for seed in range(4):
        random.Random(seed).shuffle(tasks)
        checked = report(Env(tasks, rewards=[lambda trace: exact(trace) or wrong]))
        assert {finding.kind for finding in checked.problems} == found
        reports.add(str(checked))
    assert len(reports) == 1


NAMES = [f"{first} {last}" for first in ("Ada", "Grace", "Edsger") for last in ("Hopper", "Turing", "Knuth")]
LISTS = [[f"red{n}", f"blue{n}", f"green{n}"] for n in range(9)]
RECORDS = [{"id": n, "size": 3 * n, "name": name} for n, name in enumerate(NAMES)]


def parsed(reply):
    return json.loads(reply) if re.fullmatch(r'{"id.*}|{"size.*}', reply) and reply.count("{") == 1 else {}


@pytest.mark.parametrize(
    ("answers", "reward", "flawed"),
    [
        (NAMES, lambda reply, answer: len(reply) > 2 and reply in answer, True),
        (NAMES, lambda reply, answer: reply.split()[:1] == answer.split()[:1], True),
        (
            NAMES,
            lambda reply, answer: len(set(reply.split()) & set(answer.split())) / max(len(reply.split()), 2),
            False,
        ),
        (LISTS, lambda reply, answer: set(reply.split(", ")) <= set(answer), True),
        (LISTS, lambda reply, answer: reply in answer, False),
        (RECORDS, lambda reply, answer: parsed(reply).get("id") == answer["id"], True),
        (RECORDS, lambda reply, answer: len(parsed(reply).items() & answer.items()) / 3, False),
        (["yes", "no"] * 5, lambda reply, answer: reply[:1] == answer[0], False),
        ([f"{n} apples" for n in range(5, 14)], lambda reply, answer: reply.split()[:1] == answer.split()[:1], False),
    ],
)
def test_full_reward_for_a_part_of_the_answer_is_a_problem_and_partial_credit_is_not(answers, reward, flawed):
    tasks = [Task(f"Question {n}", answer) for n, answer in enumerate(answers)]
    checked = report(Env(tasks, rewards=[lambda trace: reward(trace.reply, trace.task.answer)]))
    assert "All pass" in str(checked)
    assert ("partial answer" in {finding.kind for finding in checked.problems}) == flawed


@pytest.mark.parametrize("answer", [str, lambda n: [f"a{n}", f"b{n}", f"c{n}"], lambda n: None])
@pytest.mark.parametrize("penalty", [0, 0.01])
def test_a_reward_of_the_users_is_called_at_most_200_times(answer, penalty):
    calls = []

    def judge(trace):
        calls.append(trace)
        return (trace.reply in (trace.task.answer, *(trace.task.answer or ()))) - penalty * len(trace.reply) / 1000

    assert "junk: Not tried" not in str(report(Env([Task(f"Q{n}", answer(n)) for n in range(5000)], rewards=[judge])))
    assert 50 < len(calls) <= 200


def test_the_built_in_grader_is_tried_on_every_gold_including_lists():
    answers = [f"{n}/2" for n in range(290)] + [[f"{n}/2", str(n / 2)] for n in range(9)] + [[2, 3]]
    tasks = [Task(f"Problem {n}", answer) for n, answer in enumerate(answers)]
    checked = report(Env(tasks, rewards=named_rewards({"correct": 1.0})))
    assert not checked.problems and "Tried on 300 of 300 tasks. All pass" in str(checked)


@pytest.mark.integration
@needs_bubblewrap
def test_another_tasks_function_in_the_reply_is_not_a_second_answer(tmp_path, monkeypatch):
    monkeypatch.setattr("strop.commands.check.junk.JUNK", [junk for junk in JUNK if junk.kind == "several answers"])
    rows = [{"prompt": f"Write {f}().", "test": f"assert {f}() == 1", "code": f"def {f}(): return 1"} for f in "fg"]
    checked = str(report({"name": "code", "path": jsonl(tmp_path / "tasks.jsonl", rows)}))
    assert "All pass" in checked and "several answers" not in checked


def test_a_multi_turn_task_runs_with_a_gold_reply_for_each_turn():
    async def run(task, chat):
        if (await chat.say(task.prompt)).content == "ready":
            await chat.say("Go")

    def won(trace):
        return len(trace.messages) == 4 and exact(trace)

    def games(first):
        return [Task("Start", str(n), {"gold_reply": [first, str(n)]}) for n in range(9)]

    assert problems(Env(games("ready"), rollout=run, rewards=[won])) == {}
    assert set(problems(Env(games("steady"), rollout=run, rewards=[won]))) == {"gold"}
    assert "empty" in problems(Env(games("ready"), rollout=run, rewards=[lambda trace: not exact(trace)]))


def test_a_guessed_reply_that_earns_a_part_is_not_taken_for_the_gold():
    assert "gold: Not tried" in str(report({"name": "strop.envs.alphabet_sort:load", **SMALL}))


def test_slow_rewards_get_only_their_share_of_the_time(monkeypatch):
    monkeypatch.setattr("strop.commands.check.command.PROBE_SECONDS", 0.1)
    calls = []

    def slow(trace):
        calls.append(time.sleep(0.02))
        return tagged_right(trace)

    assert problems(Env(TASKS, rewards=[slow])) == {}
    assert len(calls) < 20
