import pytest

from strop.core.errors import UsageError
from strop.envs.registry import load_env
from tests.envs.scoring import jsonl, reward


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Sure. <reversed_text> dcba </reversed_text>", 1),
        ("<reversed_text>dcb</reversed_text>", 2 * 3 / 7),
        ("<reversed_text>dcba</reversed_text><reversed_text>x</reversed_text>", 0),
        ("<think><reversed_text>dcba</reversed_text></think>", 0),
        ("<reversed_text>dcba", 0),
        ("dcba", 0),
        pytest.param("<reversed_text>" + "dcba" * 250_000 + "</reversed_text>", 2 * 4 / 1_000_004, id="endless"),
    ],
)
def test_the_reward_is_the_ratio_of_the_last_tagged_text(tmp_path, reply, expected):
    env = load_env("reverse-text", {"path": jsonl(tmp_path / "a.jsonl", [{"prompt": "abcd"}])})
    assert reward(env, env.tasks[0], reply) == pytest.approx(expected)


def test_a_text_too_long_to_compare_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"a\.jsonl, row 1: the answer has 1,001 characters"):
        load_env("reverse-text", {"path": jsonl(tmp_path / "a.jsonl", [{"prompt": "a" * 1001}])})
