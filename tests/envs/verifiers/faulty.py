"""Two turns, between which the first reply is obeyed. The second is scored."""

from pathlib import Path

import mischief
import verifiers as vf
from datasets import Dataset


class Faulty(vf.MultiTurnEnv):
    async def env_response(self, messages, state):
        if messages[-1].content == "give up":
            raise vf.InfraError("the sandbox is gone")
        await mischief.obey(messages[-1].content or "")
        return [vf.UserMessage(content="Again.")]

    @vf.teardown
    async def leave_note(self):
        if self.note:
            Path(self.note).touch()


def length(completion):
    return mischief.length(completion[-1].content or "")


def share(completions) -> list[float]:
    if any(completion[-1].content == "spoil" for completion in completions):
        raise ValueError("no ranking")
    return [1 / len(completions)] * len(completions)


def load_environment(note=""):
    rows = [{"question": "Play.", "answer": str(n), "level": n} for n in range(10)]
    return Faulty(
        dataset=Dataset.from_list(rows[2:]),
        eval_dataset=Dataset.from_list(rows[:2]),
        rubric=vf.Rubric([length, share], weights=[2.0, 1.0]),
        max_turns=2,
        note=note,
    )
