"""Scores of replies that a test writes, and files of rows for an environment to read."""

import asyncio
import json

from strop.core.message import Message
from strop.core.trace import Trace, node_of
from strop.rewards.reward import score


def reward(env, task, reply):
    trace = Trace(task, [node_of(None, Message(role="assistant", content=reply))], max_tokens=100)
    asyncio.run(score(trace, env.rewards))
    return trace.reward


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def prime_row(prompt, ground_truth, **columns):
    """A row in the layout of prime-rl's data sets."""
    info = json.dumps({"ground_truth": ground_truth})
    return {"problem_id": "1", "task_type": "any", "prompt": prompt, "verification_info": info, **columns}
