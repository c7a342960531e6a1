import gc

import pytest

from strop.core.errors import UsageError
from strop.envs.registry import load_env
from strop.rewards.grader.extraction import EXTRACTORS
from strop.rewards.named import OF_REPLY, OF_VERDICT
from tests.envs.scoring import jsonl, reward

SUMS = [{"question": f"What is {n} + 1?", "answer": n + 1, "level": n % 5} for n in range(20)]
INSTRUCTION = r"Reason step by step, and put your final answer within \boxed{}."


@pytest.fixture
def load(tmp_path):
    return lambda rows=SUMS, **options: load_env("math", {"path": jsonl(tmp_path / "a.jsonl", rows), **options})


def test_a_file_trains_with_only_its_path(load):
    env = load()
    assert (len(env.tasks), len(env.eval_tasks)) == (18, 2)
    task = next(task for task in [*env.tasks, *env.eval_tasks] if task.source == "a.jsonl, row 4")
    assert (task.prompt, task.answer, task.info) == (f"What is 3 + 1?\n\n{INSTRUCTION}", "4", {})
    assert [reward(env, task, reply) for reply in (r"\boxed{4.0}", r"\boxed{5}", "4")] == [1, 0, 0]


def test_the_split_ignores_order_and_wording(load):
    assert [task.id for task in load(SUMS[::-1]).eval_tasks] == [task.id for task in load().eval_tasks]
    reworded = load(instruction="Box it.", system_prompt="Be brief.")
    assert [task.source for task in reworded.eval_tasks] == [task.source for task in load().eval_tasks]


@pytest.mark.parametrize(
    ("answer", "final"),
    [("6 * 12 = 72\n#### 72", "72"), (r"So $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}"), ("007", "007")],
)
def test_a_worked_answer_gives_its_result(load, answer, final):
    env = load([{"Task": "?", "solution": answer}], prompt_column="task", answer_column="Solution")
    assert env.tasks[0].answer == final


@pytest.mark.parametrize(
    ("question", "options", "added"),
    [
        (r"1+1? Output the final answer within \boxed{}.", {}, False),
        (r"1+1? Answer as \boxed{number}.", {}, False),
        ("1+1?", {"system_prompt": r"Use \boxed{...}."}, False),
        ("1+1?", {"instruction": ""}, False),
        (r"Fill in the blank: $1 + \boxed{\phantom{1}} = 2$.", {}, True),
    ],
)
def test_the_instruction_is_not_doubled(load, question, options, added):
    (task,) = load([{"question": question, "answer": "2"}], **options).tasks
    assert task.messages[-1].content == (f"{question}\n\n{INSTRUCTION}" if added else question)


def test_a_system_prompt_replaces_that_of_the_rows(load):
    rows = [{"prompt": [{"role": "system", "content": "Old."}, {"role": "user", "content": "1+1?"}], "answer": "2"}]
    for options, expected in [({}, ["Old."]), ({"system_prompt": "New."}, ["New."]), ({"system_prompt": ""}, [])]:
        (task,) = load(rows, instruction="Box it.", **options).tasks
        assert [message.content for message in task.messages] == [*expected, "1+1?\n\nBox it."]


def test_a_separate_file_is_evaluated_whole_and_never_trained_on(load, tmp_path):
    rows = [{"problem": "What is 4 + 1?", "gold": 5}, {"problem": "What is 99 + 1?", "gold": 100}]
    env = load(eval_path=jsonl(tmp_path / "b.jsonl", rows), filters={"level": {"min": 4}})
    assert [task.answer for task in env.tasks] == ["10", "15", "20"]
    assert [task.answer for task in env.eval_tasks] == ["5", "100"]


def test_a_row_of_totals_is_not_a_problem(load):
    with pytest.raises(UsageError, match=r"row 21: .* row of totals"):
        load([*SUMS, {"question": "Total", "answer": 210}])


def test_rewards_are_weighted(load):
    env = load(rewards={"acc": 2, "format": 0.5})
    assert reward(env, env.tasks[0], r"<think>Hm.</think><answer>\boxed{-1}</answer>") == 2 * -0.5 + 0.5


@pytest.mark.parametrize("extractor", EXTRACTORS)
def test_the_gold_reply_earns_the_most_from_every_reward(load, extractor):
    for name in [*OF_REPLY, *OF_VERDICT]:
        env = load(SUMS[:1], extractor=extractor, rewards={name: 1})
        assert reward(env, env.tasks[0], env.tasks[0].info.get("gold_reply", r"\boxed{1}")) == 1, name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filters": {"level": 9}}, "No row of .* passes the filters"),
        ({"filters": {"levl": 1}}, 'row 1: there is no column "levl". Did you mean "level"'),
        ({"answer_column": "anser"}, 'Did you mean "answer"'),
        ({"rewards": {"corect": 1}}, 'Did you mean "correct"'),
        ({"extractor": "box"}, 'Did you mean "boxed"'),
        ({"eval_count": 21}, "only 20 different prompts"),
    ],
)
def test_a_wrong_option_says_what_to_do(load, options, message):
    with pytest.raises(UsageError, match=message):
        load(**options)
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("file", "rows"), [("gsm8k/train.jsonl", 7473), ("deepscaler/subset.parquet", 1208), ("skywork/aime25.parquet", 30)]
)
def test_published_files_load_as_they_are(shared_data, file, rows, caplog):
    env = load_env("math", {"path": str(shared_data / file)})
    assert env.eval_tasks and len(env.tasks) + len(env.eval_tasks) == rows
    assert all(task.prompt.count(r"within \boxed{}") == 1 and "####" not in task.answer for task in env.tasks)
    assert ("subset.parquet, row 266" in caplog.text) == ("deepscaler" in file)
