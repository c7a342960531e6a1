"""An environment: tasks, the way to play one, and rewards."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from strop.chat.chat import Chat
from strop.core.errors import RolloutError, RolloutTimeout, RunError, UsageError, describe
from strop.core.task import Task
from strop.core.trace import Failure, Trace
from strop.rewards.reward import Reward, RewardFunction, score


class Env:
    """Tasks to train on, unseen tasks to evaluate on, and rewards whose weighted sum is trained on."""

    def __init__(
        self,
        tasks: Iterable[Task] = (),
        *,
        eval_tasks: Iterable[Task] = (),
        rewards: Iterable[Reward | RewardFunction],
        name: str | None = None,
    ) -> None:
        self.tasks = _checked(tasks, "tasks")
        self.eval_tasks = _checked(eval_tasks, "eval_tasks")
        self.rewards = _named(rewards)
        self.name = name

    async def _play(self, task: Task, chat: Chat) -> None:
        await chat.say(task.prompt)


async def run_rollout(env: Env, chat: Chat, timeout_seconds: float) -> Trace:
    """Play the chat's task and score it. A failure of this rollout alone is recorded in its trace."""
    trace = chat.trace
    try:
        try:
            async with asyncio.timeout(timeout_seconds) as deadline:
                await env._play(trace.task, chat)
                await score(trace, env.rewards)
        except (RolloutError, RunError):
            raise
        except Exception as error:
            if deadline.expired():
                raise RolloutTimeout(
                    f"The rollout took over {timeout_seconds:g} seconds. Raise rollout.timeout_seconds if it needs to."
                ) from None
            raise RolloutError(f"The environment raised {describe(error)}.") from error
    except RolloutError as error:
        trace.error = Failure(error.kind, str(error))
    return trace


def _checked(tasks: Iterable[Task], argument: str) -> Sequence[Task]:
    tasks = list(tasks)
    for index, task in enumerate(tasks):
        if not isinstance(task, Task):
            raise UsageError(f"{argument}[{index}] is {task!r:.80}. Each must be a strop.Task(prompt, answer).")
    return tasks


def _named(functions: Iterable[Reward | RewardFunction]) -> list[Reward]:
    """The rewards, with a number after each name that is already taken, as two lambdas' would be."""
    if not isinstance(functions, Iterable) or not (functions := list(functions)):
        raise UsageError("An environment needs a list of at least one reward, as in rewards=[exact].")
    rewards = []
    uses: Counter[str] = Counter()
    for function in functions:
        reward = function if isinstance(function, Reward) else Reward(function)
        uses[reward.name] += 1
        rewards.append(reward if uses[reward.name] == 1 else replace(reward, name=f"{reward.name}_{uses[reward.name]}"))
    return rewards
