import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strop.core.errors import RolloutError
from strop.core.message import Message
from strop.core.records import trace_from, trace_line
from strop.core.sampler import Completion, VersionSpan
from strop.core.task import Task
from strop.core.trace import Trace, add_node, graft, node_of

# Few values, so that turns often share messages and tokens.
TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=3)
TURNS = st.lists(st.tuples(st.integers(0, 9), st.sampled_from("xy"), TOKENS, TOKENS, st.booleans()), max_size=8)


def grown(turns):
    """A trace in which each turn follows any earlier one, and the tokens before and in each reply."""
    trace, ends, replies = Trace(Task("Hi")), [([], [])], []
    for number, (choice, text, given_ids, sampled, rewritten) in enumerate(turns):
        messages, token_ids = ends[choice % len(ends)]
        messages = [*messages, Message(role="user", content=text)]
        prompt = (token_ids[:-1] if rewritten else token_ids) + given_ids
        reply = Message(role="assistant", content=str(sampled))
        completion = Completion(sampled, [-1.0 - number] * len(sampled), [VersionSpan(number, 0, len(sampled))])
        add_node(trace, node_of(graft(trace, messages, prompt), reply, sampled=completion))
        assert trace.messages == [*messages, reply]
        ends.append(([*messages, reply], prompt + sampled))
        replies.append((prompt, sampled))
    return trace, replies


@given(TURNS)
def test_each_sampled_token_is_trained_once_after_its_own_prompt(turns):
    trace, replies = grown(turns)
    trained = sorted(
        (-branch.logprobs[place] - 1, branch.token_ids[: place + 1].tolist())
        for branch in trace.branches
        for place in np.flatnonzero(branch.trained_mask)
    )
    assert trained == [
        (number, prompt + sampled[: index + 1])
        for number, (prompt, sampled) in enumerate(replies)
        for index in range(len(sampled))
    ]
    assert trace.sampled_tokens == len(trained)


@given(TURNS)
def test_branches_have_aligned_arrays_and_end_in_a_reply(turns):
    for branch in grown(turns)[0].branches:
        assert len(branch.token_ids) == len(branch.sampled_mask) == len(branch.trained_mask) == len(branch.logprobs)
        assert np.array_equal(branch.logprobs != 0, branch.sampled_mask)
        assert not (branch.trained_mask & ~branch.sampled_mask).any()
        assert branch.trained_mask[-1]


@given(TURNS)
def test_a_trace_survives_its_record(turns):
    trace, _ = grown(turns)
    trace.turn_rewards = {len(trace.nodes) - 1: 0.5}
    line = trace_line(trace)
    again = trace_from(json.loads(line))
    assert trace_line(again) == line
    assert again.turn_rewards == trace.turn_rewards


def test_a_prompt_that_is_already_there_adds_no_node():
    trace, messages = Trace(Task("Hi")), [Message(role="system", content="A"), Message(role="user", content="B")]
    assert graft(trace, messages, [1, 2]) == graft(trace, messages, [1, 2]) == 1
    assert graft(trace, messages, [1, 2, 3]) == 2


@pytest.mark.parametrize("logprobs", [[], [float("nan")], [float("-inf")]])
def test_a_sampled_token_needs_a_log_probability(logprobs):
    with pytest.raises(RolloutError, match="log-probability"):
        node_of(None, Message(role="assistant", content=""), sampled=Completion([1], logprobs))
