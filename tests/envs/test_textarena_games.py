import random
import sys

import pytest

from strop import UsageError
from strop.envs.textarena_games import load
from tests.chat.scripted import play


def halving(prompt):
    low, high = 1, 20
    for hint in prompt.split("The target number is ")[1:]:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if hint.startswith("higher") else (low, middle - 1)
    return f"<think>Not [0].</think>[{(low + high) // 2}]"


def test_a_game_is_won_from_its_hints_the_same_way_each_time_and_leaves_random_alone():
    env = load(count=4, eval_count=0)
    state = random.getstate()
    traces = [play(env, [halving] * 5, task) for task in env.tasks]
    assert all(trace.rewards == {"outcome": 1, "won": 1} for trace in traces)
    assert len({trace.reply for trace in traces}) > 1
    assert play(env, [halving] * 5).messages == traces[0].messages
    assert random.getstate() == state


def test_junk_and_unfinished_games_earn_nothing():
    assert play(load(count=1), ["pass"] * 9).reward == 0
    trace = play(load(count=1, max_turns=1, options={"max_number": 10**6}), ["[1]"] * 9)
    assert (trace.reward, trace.truncated) == (0, True)


@pytest.mark.parametrize(("game", "words"), [("GuessNumber-v0", "Did you mean"), ("TicTacToe-v0", "for one player")])
def test_a_game_that_cannot_be_played_is_refused(game, words):
    with pytest.raises(UsageError, match=words):
        load(game)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "textarena.envs.registration", None)
    with pytest.raises(UsageError, match=r'^[^\n]*pip install "strop\[textarena\]"$'):
        load()
