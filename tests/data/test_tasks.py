import json

import pytest

from strop.core.errors import UsageError
from strop.core.task import Task
from strop.data.prompts import prompt_of
from strop.data.rows import Row
from strop.data.tasks import answer_of, tasks_from

USER = {"role": "user", "content": "Agent?"}


def tasks(records, skip_invalid=False):
    rows = (Row(values, f"a.csv, row {number}") for number, values in enumerate(records, 1))
    return tasks_from(rows, lambda row: Task(prompt_of(row), answer_of(row)), skip_invalid)


@pytest.mark.parametrize(
    "values",
    [
        {"question": " Agent? ", "answer": "007 "},
        {"problem": "Agent?", "gold": ["007"]},
        {"prompt": "Agent?", "ground_truth": '["007"]'},
        {"messages": [USER, {"role": "assistant", "content": "It is 007."}], "answer": "007"},
        {"prompt": [USER], "reward_model": {"ground_truth": "007", "style": "rule"}},
        {"prompt": json.dumps([USER]), "verification_info": '{"ground_truth": "007"}'},
        {"prompt": repr([USER]), "reward_model": "{'ground_truth': '007'}"},
    ],
)
def test_usual_layouts_give_the_same_task(values):
    assert tasks([values]) == [Task("Agent?", "007")]


@pytest.mark.parametrize(("answer", "text"), [(0, "0"), (-2.5, "-2.5"), ("[1, 2]", "[1, 2]"), ("None", "None")])
def test_answers_become_text(answer, text):
    assert tasks([{"question": "?", "answer": answer}])[0].answer == text


def test_a_conversation_is_kept_without_nulls():
    system = {"role": "system", "content": "Be brief."}
    assert tasks([{"prompt": [{**system, "name": None}, USER], "answer": "1"}])[0].prompt == [system, USER]


def test_accents_and_spaces_have_one_spelling():
    assert tasks([{"question": "Is\u00a0Zoe\u0308?", "answer": "1"}])[0].prompt == "Is Zo\u00eb?"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"question": "?", "answer": " "}, 'the column "answer" is empty'),
        ({"question": "?", "answer": float("nan")}, 'the column "answer" is empty'),
        ({"question": None, "answer": "1"}, 'the column "question" is empty'),
        ({"question": "?", "answer": "#REF!"}, "missing value"),
        ({"question": "?", "answer": ["1", "2"]}, "2 answers, and this environment takes one"),
        ({"question": "?", "result": "1"}, "only question, result.*answer_column"),
        ({"question": 5, "answer": "1"}, "not text or a list of messages"),
        ({"question": "cut \ud83d", "answer": "1"}, "surrogate"),
        ({"prompt": [{"role": "system", "content": "Hi"}], "answer": "1"}, "no message from the user"),
        (
            {"prompt": [{"role": "user", "content": [{"type": "image"}]}], "answer": "1"},
            "1 image placeholder and 0 images",
        ),
    ],
)
def test_an_invalid_row_is_named(values, message):
    with pytest.raises(UsageError, match=f"(?s)a.csv, row 2: .*{message}.*skip_invalid = true"):
        tasks([{"question": "?", "answer": "1"}, values])


def test_one_invalid_row_in_a_hundred_is_skipped_with_a_warning(caplog):
    good, bad = {"question": "?", "answer": "1"}, {"question": "?", "answer": ""}
    assert len(tasks([bad] + [good] * 99)) == 99
    assert caplog.messages == ['a.csv, row 1: the column "answer" is empty. The row is skipped.']
    with pytest.raises(UsageError, match="2 of 100"):
        tasks([bad] * 2 + [good] * 98)
    assert len(tasks([bad] * 2000 + [good], skip_invalid=True)) == 1
    with pytest.raises(UsageError, match="row 1"):
        tasks([bad], skip_invalid=True)
