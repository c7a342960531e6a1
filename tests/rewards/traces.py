"""Traces of replies that a test writes."""

from strop.core.message import Message
from strop.core.sampler import Completion
from strop.core.task import Task
from strop.core.trace import Trace, add_node, node_of


def trace_of(reply, answer="7", *, tokens=1, max_tokens=100, tool_calls=0):
    trace = Trace(Task("A question.", answer), max_tokens=max_tokens)
    parent = None
    for _ in range(tool_calls):
        call = {"type": "function", "function": {"name": "python", "arguments": {}}}
        parent = add_node(trace, node_of(parent, Message(role="assistant", content="", tool_calls=[call])))
        parent = add_node(trace, node_of(parent, Message(role="tool", content="7")))
    sampled = Completion([1] * tokens, [-1.0] * tokens)
    add_node(trace, node_of(parent, Message(role="assistant", content=reply), sampled=sampled))
    return trace
