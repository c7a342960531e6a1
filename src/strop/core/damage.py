"""Read a trace from a file that may have been edited, or written by another program."""

from collections.abc import Mapping
from typing import Any

from strop.core.records import trace_from
from strop.core.trace import Trace

# What using a line raises if it is JSON, and not a trace.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RecursionError)


class DamagedTrace(ValueError):
    """Why a line is no trace, as a sentence that follows the line's place."""


def checked_trace(record: Mapping[str, Any]) -> Trace:
    """The trace in a parsed line, if it is a tree: walking up from a node that is its own ancestor would never end."""
    try:
        trace = trace_from(record)
        damaged = [
            index
            for index, node in enumerate(trace.nodes)
            if not (node.parent is None or node.parent in range(index))
            or not len(node.token_ids) == len(node.sampled_mask) == len(node.logprobs)
        ]
    except MALFORMED:
        raise DamagedTrace("this is not a trace that strop saved.") from None
    if damaged:
        raise DamagedTrace(f"node {damaged[0]} of the trace is damaged.")
    return trace
