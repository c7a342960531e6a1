"""Play an environment with replies that are written in advance."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

from strop.chat.calls import ToolSchemas
from strop.core.errors import RolloutError, RolloutTimeout
from strop.core.message import Message
from strop.core.sampler import SamplingParams
from strop.core.task import Task
from strop.core.trace import Trace
from strop.envs.env import Env, run_rollout
from strop.inference.text_chat import NoBaseUrl, Response, TextChat

Script = Sequence[str]
"""A reply for each turn. The last is said again for as long as the episode goes on."""

MOST_TURNS = 100
CHARACTERS_PER_TOKEN = 4  # so that a reward of length sees a plausible one
GRACE_SECONDS = 3
UNPLAYED = "the environment is too slow, or it uses chat.base_url(), which needs a model."


@dataclass(frozen=True)
class Probe:
    """`deadline` is on the clock of `time.monotonic`."""

    env: Env
    max_tokens: int
    deadline: float

    async def play(self, task: Task, script: Script) -> Trace | None:
        """The scored trace, or None if time ran out or the environment cannot be played by a script."""
        turn = 0

        async def respond(messages: Sequence[Message], tools: ToolSchemas, params: SamplingParams) -> Response:
            nonlocal turn
            if (turn := turn + 1) > MOST_TURNS:
                raise RolloutError(f"The episode had not ended after {MOST_TURNS} turns. Set max_turns.")
            text = script[min(turn, len(script)) - 1]
            return Response(text, tokens=min(len(text) // CHARACTERS_PER_TOKEN + 1, self.max_tokens))

        if (left := self.deadline - time.monotonic()) <= 0:
            return None
        chat = TextChat(task, respond, SamplingParams(self.max_tokens))
        trace = await run_rollout(self.env, chat, left + GRACE_SECONDS)
        return None if trace.error and trace.error.kind in (RolloutTimeout.kind, NoBaseUrl.kind) else trace


def is_single_turn(env: Env) -> bool:
    """Whether the model is only given the task's prompt."""
    return bool(env.rewards) and env.rollout is Env(rewards=env.rewards).rollout


def drawn_tasks(env: Env, most: int) -> list[Task]:
    """Tasks of both sides in a fixed random order, so that any start of the list stands for them all."""
    tasks = [*env.tasks, *env.eval_tasks]
    return random.Random(0).sample(tasks, min(most, len(tasks)))
