import pytest

from strop import UsageError
from strop.envs.wordle import load, marks
from tests.chat.scripted import play


@pytest.mark.parametrize(
    ("guess", "word", "expected"),
    [
        ("crane", "crane", "GGGGG"),
        ("speed", "abide", "XXYXY"),
        ("geese", "those", "XXXGG"),
        ("allay", "label", "YYYXX"),
    ],
)
def test_a_letter_is_marked_at_most_as_often_as_the_word_has_it(guess, word, expected):
    assert marks(guess, word) == expected


def test_a_game_goes_on_until_the_word_is_found(tmp_path):
    (tmp_path / "words.csv").write_text("Word\nCrane\n")
    env = load(str(tmp_path / "words.csv"))
    trace = play(env, ["<guess>react</guess>", "crane", "<guess> CRANE </guess>", "never asked"])
    assert trace.messages[2].content == "R E A C T\nY Y G Y X\nGuesses left: 5."
    assert "no guess" in trace.messages[4].content
    assert (len(trace.messages), trace.rewards, trace.reward) == (6, {"solved": 1, "greens": 1}, 1.2)


def test_junk_uses_up_the_guesses_and_earns_nothing():
    env = load(guesses=3)
    word = env.tasks[0].answer
    trace = play(env, [env.tasks[0].prompt, f"<think><guess>{word}</guess></think>", f"<guess>{word} other</guess>"])
    assert (len(trace.messages), trace.reward, trace.truncated) == (6, 0, False)


def test_evaluation_words_are_never_trained_on():
    env = load()
    assert len(env.eval_tasks) > 50
    assert not {task.answer for task in env.tasks} & {task.answer for task in env.eval_tasks}


def test_a_bad_word_is_named_by_its_row(tmp_path):
    (tmp_path / "words.jsonl").write_text('{"word": "crane"}\n{"word": "cat"}\n')
    with pytest.raises(UsageError, match=r'row 2.*"cat"'):
        load(str(tmp_path / "words.jsonl"))
