import math

import numpy as np
import pytest
import torch

from strop.algorithms.objective import Objective
from strop.algorithms.settings import PRESETS, ObjectiveSettings
from strop.algorithms.surrogates import Tokens
from strop.core.message import Message
from strop.core.sampler import Completion
from strop.core.task import Task
from strop.core.trace import Failure, Group, Node, Trace


def group_of(rewards, lengths=None):
    traces = []
    for reward, length in zip(rewards, lengths or [2] * len(rewards), strict=True):
        node = Node.of(None, Message(role="assistant", content=""), [1, 2], Completion([3] * length, [-1.0] * length))
        traces.append(Trace(Task("x"), [node], reward=reward, error=Failure("reward", "") if reward is None else None))
    return Group("env", traces)


def objective(preset, **changes):
    return Objective(ObjectiveSettings(preset=preset, **changes), max_tokens=10)


def loss_at(objective, batch, ratio):
    total = 0.0
    for sample in batch.samples:
        sampled = torch.as_tensor(sample.logprobs)
        losses = objective.loss(Tokens(sampled + math.log(ratio), sampled, torch.as_tensor(sample.advantages)))
        total += float(np.dot(losses.numpy(), sample.weights))
    return total / batch.normaliser


@pytest.mark.parametrize("preset", PRESETS)
def test_equal_rewards_have_no_advantage_and_cost_nothing(preset):
    assert objective(preset).advantages(group_of([0.7] * 7)) == [0.0] * 7
    assert objective(preset).batch([group_of([0.7] * 7)]).samples == []


def test_a_failed_rollout_is_outside_baseline_loss_and_divisor():
    group = group_of([1, 0, None, 1], [1, 2, 50, 3])
    assert objective("dr_grpo").advantages(group) == pytest.approx([1 / 3, -2 / 3, None, 1 / 3])
    batch = objective("dapo").batch([group, group_of([None, None]), group_of([None, 1], [9, 4])])
    assert (len(batch.samples), batch.normaliser) == (3, 1 + 2 + 3 + 4)


STANDARD = 0.5 / (math.sqrt(0.5) + 1e-4)


@pytest.mark.parametrize(
    ("preset", "ratio", "expected"),
    [
        ("grpo", 1.5, STANDARD * (-1.2 + 1.5) / 4),
        ("grpo", 0.5, STANDARD * (-0.5 + 0.8) / 4),
        ("dapo", 1.5, STANDARD * (-1.28 * 2 + 1.5 * 6) / 12),
        ("dr_grpo", 1.5, 0.5 * (-1.2 * 2 + 1.5 * 6) / 40),
    ],
)
def test_presets_give_the_loss_worked_out_by_hand(preset, ratio, expected):
    batch = objective(preset).batch([group_of([1, 0], [2, 6]), group_of([1, 1], [2, 2])])
    assert loss_at(objective(preset), batch, ratio) == pytest.approx(expected, rel=1e-5)


def test_any_part_of_a_preset_can_be_overridden():
    changed = objective("dapo", advantage="centred", surrogate="weighted")
    assert loss_at(changed, changed.batch([group_of([1, 0], [2, 6])]), 2.0) == pytest.approx((-2 + 6) / 8)
