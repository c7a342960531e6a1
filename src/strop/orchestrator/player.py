"""Play one task several times."""

from dataclasses import dataclass, replace

from strop.chat.chat import Chat, Host
from strop.chat.template import Template
from strop.core.sampler import Sampler, SamplingParams, derive_seed
from strop.core.task import Task
from strop.core.trace import Group
from strop.envs.env import Env, run_group


@dataclass(frozen=True)
class Player:
    sampler: Sampler
    template: Template
    params: SamplingParams
    timeout_seconds: float
    host: Host | None = None

    async def group(self, name: str, env: Env, task: Task, size: int, seed: int) -> Group:
        """`size` scored rollouts, each with a seed of its own."""
        params = [replace(self.params, seed=derive_seed(seed, index)) for index in range(size)]
        chats = [Chat(task, self.sampler, self.template, seeded, self.host) for seeded in params]
        return Group(name, await run_group(env, chats, self.timeout_seconds))
