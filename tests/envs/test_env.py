import asyncio

import pytest

from strop import Env, Task, UsageError
from strop.envs.env import run_rollout
from tests.chat.scripted import assert_token_exact, chat_with, play, tokenizer_for

TASKS = [Task("Hi")]


def length(trace):
    return len(trace.reply)


async def endless(task, chat):
    while True:
        await chat.say(task.prompt)


def test_a_rollout_is_plain_code_and_its_whole_episode_is_scored():
    async def twice(task, chat):
        reply = await chat.say(task.prompt)
        await chat.say(f"Why {reply.content}?")

    trace = play(Env(TASKS, rollout=twice, rewards=[length]), ["no", "because"])
    assert [message.content for message in trace.messages] == ["Hi", "no", "Why no?", "because"]
    assert (trace.reward, trace.truncated, len(trace.branches)) == (7, False, 1)


@pytest.mark.parametrize(("history", "sampled"), [(120, 8), (140, None)])
def test_a_history_near_or_past_the_context_ends_as_truncated_and_is_scored(history, sampled):
    async def grow(task, chat):
        await chat.say("a" * 20)
        await chat.say("a" * (history - 62))

    replies = ["ok<|im_end|>", "x" * 50]
    chat, sampler = chat_with(tokenizer_for("qwen3"), replies, context_tokens=128)
    trace = asyncio.run(run_rollout(Env(TASKS, rollout=grow, rewards=[length]), chat, 30))
    assert [len(prompt) for prompt in sampler.prompts[1:]] == ([history] if sampled else [])
    assert (trace.error, trace.truncated, trace.reward) == (None, True, sampled or 2)
    assert_token_exact(trace, sampler)


def test_a_first_prompt_that_is_too_long_is_an_error():
    trace = play(Env(TASKS, rewards=[length]), ["x"], context_tokens=10)
    assert (trace.error.kind, trace.reward) == ("prompt_too_long", None)


def test_the_limit_on_turns_ends_an_episode_even_from_inside_a_task_group():
    async def grouped(task, chat):
        async with asyncio.TaskGroup() as group:
            group.create_task(endless(task, chat))

    for rollout in (endless, grouped):
        trace = play(Env(TASKS, rollout=rollout, rewards=[length], max_turns=3), ["a", "bb", "ccc", "dddd"])
        assert (trace.error, trace.truncated, trace.reward) == (None, True, 3)


@pytest.mark.parametrize(("rewards", "expected"), [([], {"turns": 0.75}), ([length], {"length": 2, "turns": 0.75})])
def test_turn_rewards_are_kept_by_node_and_added_to_the_episodes(rewards, expected):
    async def rewarded(task, chat):
        for value in (0.25, 0.5):
            await chat.say(task.prompt)
            chat.reward(value)

    trace = play(Env(TASKS, rollout=rewarded, rewards=rewards), ["a", "bb"])
    assert (trace.turn_rewards, trace.rewards, trace.reward) == ({1: 0.25, 3: 0.5}, expected, sum(expected.values()))


async def silent(task, chat):
    pass


async def hangs(task, chat):
    await asyncio.sleep(60)


async def raises(task, chat):
    await chat.say("Hi")
    raise KeyError("oops")


async def gives_nan(task, chat):
    await chat.say("Hi")
    chat.reward(float("nan"))


@pytest.mark.parametrize(
    ("rollout", "kind", "words"),
    [
        (silent, "env", "before the model said anything"),
        (lambda task, chat: None, "env", "async def"),
        (hangs, "timeout", "took over"),
        (raises, "env", "KeyError: 'oops' (test_env.py"),
        (gives_nan, "reward", "finite"),
    ],
)
def test_a_rollout_that_fails_has_no_reward(rollout, kind, words):
    trace = play(Env(TASKS, rollout=rollout, rewards=[length]), ["a"], timeout_seconds=0.2 if rollout is hangs else 30)
    assert (trace.error.kind, trace.reward) == (kind, None)
    assert words in trace.error.message


@pytest.mark.parametrize(
    "options",
    [{"rollout": "play"}, {"tools": length}, {"max_turns": 0}, {"max_tool_chars": 1.5}, {"tool_timeout_seconds": -1}],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Env(TASKS, rewards=[length], **options)
