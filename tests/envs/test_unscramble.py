import pytest

from strop.core.errors import UsageError
from strop.envs.registry import load_env
from tests.envs.scoring import jsonl, prime_row, reward


@pytest.mark.parametrize(("order", "expected"), [("ABCD", 1), ("DABC", 0.75), ("CDAB", 0.5), ("DCBA", 0), ("", 0)])
def test_the_reward_is_the_longest_run_whatever_the_numbering(tmp_path, order, expected):
    row = prime_row("Unscramble.", "*1*: A.\n*2*: B.\n*3*: C.\n*4*: D.")
    env = load_env("unscramble", {"path": jsonl(tmp_path / "a.jsonl", [row])})
    lines = "\n".join(f"{number}. {letter}." for number, letter in enumerate(order, 9))
    assert reward(env, env.tasks[0], f"<unscrambled_text>{lines}</unscrambled_text>") == expected


def test_the_shuffled_order_earns_nothing():
    env = load_env("unscramble", {"count": 50, "eval_count": 0})
    for task in env.tasks:
        shuffled = task.prompt.split("\n\n")[1]
        assert reward(env, task, f"<unscrambled_text>{shuffled}</unscrambled_text>") == 0


def test_an_answer_that_no_reply_could_match_is_refused(tmp_path):
    with pytest.raises(UsageError, match="row 1: the answer needs at least two numbered lines"):
        load_env("unscramble", {"path": jsonl(tmp_path / "a.jsonl", [prime_row("Unscramble.", "A.\nB.")])})
