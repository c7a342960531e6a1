import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field, ValidationError

from strop.core.errors import UsageError
from strop.envs.registry import load_env
from tests.envs.scoring import reward


@pytest.fixture(scope="module")
def env():
    return load_env("pydantic-adherence", {"count": 20, "eval_count": 0})


def accepted_by_the_model_shown(task, value):
    names = {"BaseModel": BaseModel, "Field": Field, "Literal": Literal}
    exec(task.prompt.split("```")[1].removeprefix("python"), names)
    try:
        list(names.values())[-1].model_validate(value)
    except ValidationError:
        return False
    return True


def test_the_reward_agrees_with_the_model_in_the_prompt(env):
    for task in env.tasks:
        changed = [task.answer | {key: value} for key in task.answer for value in (0, "abcdef", ["a", "b"], False)]
        for value in [task.answer, {}, task.answer | {"other": 1}, *changed]:
            assert reward(env, task, json.dumps(value)) == accepted_by_the_model_shown(task, value)


@pytest.mark.parametrize(
    ("form", "expected"), [("Here: JSON.", 1), ("{x}\n```json\nJSON\n```\n{y}", 1), ("JSON JSON", 0), ("[[[" * 9, 0)]
)
def test_one_object_is_found_in_prose_or_a_fence(env, form, expected):
    assert reward(env, env.tasks[0], form.replace("JSON", json.dumps(env.tasks[0].answer))) == expected


def test_data_that_holds_code_is_refused():
    with pytest.raises(UsageError, match=r"sandbox.*Leave path out"):
        load_env("pydantic-adherence", {"path": "justus27/pydantic-adherance-test"})
