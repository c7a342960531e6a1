"""The model as the agent. It runs commands by calling a tool, or by writing them in a code block."""

import asyncio
import re
from dataclasses import dataclass
from typing import Any

from strop.chat.chat import Chat, take_turn
from strop.core.errors import PromptTooLong
from strop.core.message import Message
from strop.envs.harbor.folder import Step
from strop.envs.harbor.shell import Shell
from strop.envs.tools import Toolbox

SYSTEM = (
    "You work in a Linux shell. To run a command, {how}:\n\n```bash\nls\n```\n\n"
    "You will then see its output. When the task is done, reply without a command."
)
BLOCK = re.compile(r"^[ \t]*```[ \t]*(\w*)[^\n`]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
SHELLS = ("bash", "sh", "shell", "")


@dataclass(frozen=True)
class Habits:
    """The environment's options for the model's side."""

    tool_calls: bool
    max_turns: int
    command_seconds: float
    max_output_chars: int

    def opening(self, instruction: str) -> list[Message]:
        how = "call the tool bash, or write it in a code block" if self.tool_calls else "write it in a code block"
        return [Message(role="system", content=SYSTEM.format(how=how)), Message(role="user", content=instruction)]


class Policy:
    """One rollout's agent. As in Harbor, each step is a new conversation in the same sandbox."""

    def __init__(self, chat: Chat, habits: Habits) -> None:
        self._chat = chat
        self._habits = habits
        self._calls_tools = False
        self.commands = 0

    async def __call__(self, step: Step, shell: Shell) -> None:
        try:
            ended = await self._converse(step, shell)
        except PromptTooLong:
            if not self._chat.trace.nodes:
                raise
            ended = False
        self._chat.trace.truncated |= not ended

    async def _converse(self, step: Step, shell: Shell) -> bool:
        """Whether the model itself ended the step."""
        habits, in_order = self._habits, asyncio.Lock()

        async def bash(command: str) -> str:
            """Run a shell command, and return its output."""
            async with in_order:  # a turn's calls build on each other
                self.commands += 1
                return await shell.run(command, habits.command_seconds, habits.max_output_chars)

        # The shell bounds the time and the length itself.
        tools = Toolbox([bash], timeout_seconds=None, max_chars=habits.max_output_chars + 200)
        messages: list[Any] = habits.opening(step.instruction)
        for _ in range(habits.max_turns):
            turn = await take_turn(self._chat, messages, tools.schemas if habits.tool_calls else None)
            messages.append(message := turn.reply.message)
            cut_off = turn.completion.finish_reason == "length"
            self._calls_tools |= bool(message.tool_calls)
            if message.tool_calls and not cut_off:
                messages += await tools.answer(message, self._chat.trace)
            # From a model that calls tools, a block is an illustration.
            elif not self._calls_tools and (command := first_command(turn.reply.content)):
                messages.append(Message(role="user", content=f"Output:\n{await bash(command)}"))
            else:
                return not cut_off
            if shell.seconds_left <= 0:
                break
        return False


def first_command(text: str) -> str:
    """Small models go on to imagine the output in further blocks, so only the first is run."""
    return next((body.strip() for kind, body in BLOCK.findall(text) if kind.lower() in SHELLS), "")
