from itertools import pairwise

import numpy as np
import pytest

from strop.envs.registry import load_env
from tests.envs.scoring import reward

SMALL = {"count": 40, "eval_count": 10}


def test_the_answer_is_the_number_of_shapes_in_the_pixels():
    tasks = load_env("count-shapes", SMALL).tasks
    for task in tasks:
        inside = (np.asarray(task.messages[0].images[0]) != 255).any(-1)
        # A convex shape has one run of pixels in its top row, and no other run that touches nothing above it.
        tops = 0
        for above, row in pairwise(inside):
            edges = np.flatnonzero(np.diff(row)) + 1
            tops += sum(not above[start:end].any() for start, end in edges.reshape(-1, 2))
        assert tops == task.answer
    assert {task.answer for task in tasks} == {1, 2, 3, 4, 5, 6}


def test_a_seed_fixes_the_tasks_and_no_image_is_on_both_sides():
    env = load_env("count-shapes", SMALL)
    assert len({task.id for task in [*env.tasks, *env.eval_tasks]}) == 50
    assert load_env("count-shapes", SMALL | {"count": 5}).eval_tasks == env.eval_tasks
    assert load_env("count-shapes", SMALL | {"seed": 1}).eval_tasks != env.eval_tasks


@pytest.mark.parametrize(
    ("reply", "expected"),
    [("3", 1), (" 3.", 1), ("There are three.", 1), ("", 0), ("13", 0), ("3.5", 0), ("2 or 3", 0), ("-3", 0)],
)
def test_only_the_right_number_alone_earns_1(reply, expected):
    env = load_env("count-shapes", SMALL)
    assert reward(env, next(task for task in env.tasks if task.answer == 3), reply) == expected
