import pytest

from strop.core.errors import UsageError
from strop.envs.registry import load_env
from tests.envs.scoring import jsonl, reward


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('{"age": 65, "name": "Oscar"}', 1),
        ('{"name": "Oscar", "age": "65"}', 0.35),
        ('{"name": "Oscar", "age": 65, "job": "nurse"}', 0.6),
        ("{}", 0.1),
        ("[]", 0),
        pytest.param("[" * 100_000, 0, id="deep"),
    ],
)
def test_the_reward_is_graded_by_right_keys(tmp_path, reply, expected):
    (tmp_path / "a.csv").write_text('prompt,answer\nWho?,"{""name"": ""Oscar"", ""age"": 65}"\n')
    env = load_env("json-extract", {"path": str(tmp_path / "a.csv")})
    assert reward(env, env.tasks[0], reply) == pytest.approx(expected)


def test_an_answer_that_is_no_object_is_refused(tmp_path):
    rows = [{"prompt": "Who?", "answer": {"name": "Oscar"}}, {"prompt": "Who else?", "answer": "Maria"}]
    with pytest.raises(UsageError, match="row 2: the answer is 'Maria', not a JSON object"):
        load_env("json-extract", {"path": jsonl(tmp_path / "a.jsonl", rows)})


def test_more_tasks_than_there_are_people_are_refused():
    with pytest.raises(UsageError, match="fewer than count"):
        load_env("json-extract", {"count": 10**7})
