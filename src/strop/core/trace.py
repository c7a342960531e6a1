"""The record of one rollout: a tree of the tokens that the model saw and sampled.

These classes are public. Operations that only strop needs are module functions, so that they stay private.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from strop.core.errors import RolloutError
from strop.core.images import ImageSpan
from strop.core.masks import UNCONSTRAINED, Masks, deduplicated, expanded
from strop.core.message import Message, as_messages, replace_images
from strop.core.sampler import Completion, Routing, VersionSpan
from strop.core.task import Task


@dataclass(frozen=True, eq=False)
class Node:
    """A message, and only the tokens that it adds to those of its ancestors.

    The three arrays have one entry per token. `logprobs` is 0.0 where `sampled_mask` is false. The spans in `versions`
    index the sampled tokens only, not `token_ids`. `parent` is an index into `Trace.nodes`.
    """

    parent: int | None
    message: Message
    token_ids: NDArray[np.int32]
    sampled_mask: NDArray[np.bool_]
    logprobs: NDArray[np.float32]
    versions: tuple[VersionSpan, ...] = ()
    _kept: Sequence[Sequence[int]] = field(default=(), repr=False)  # see `kept_tokens`; it is not stored
    _routing: Routing | None = field(default=None, repr=False)  # as in `Completion`; it is not stored either
    _allowed: Masks = field(default_factory=list, repr=False)  # likewise
    _images: Sequence[ImageSpan] = field(default=(), repr=False)  # likewise: those of a sampled node's whole prompt


@dataclass(frozen=True, eq=False)
class Branch:
    """The tokens from a root to a leaf: one sequence, exactly as the model saw it.

    `trained_mask` is `sampled_mask` without the nodes that an earlier branch already passed through, so
    that each sampled token of a trace is trained once.
    """

    nodes: tuple[Node, ...]
    token_ids: NDArray[np.int32]
    sampled_mask: NDArray[np.bool_]
    trained_mask: NDArray[np.bool_]
    logprobs: NDArray[np.float32]


@dataclass(frozen=True)
class Failure:
    """Why a rollout has no reward. `kind` is that of the `RolloutError`."""

    kind: str
    message: str


@dataclass(eq=False)
class Trace:
    """One rollout of one task. `reward` is None until it is scored, and stays None after an error.

    `rewards` holds each reward's value before weighting.
    `max_tokens` is the limit that each reply had. `info` is for an environment's own notes.
    `turn_rewards` maps a reply's node index to the value given with `chat.reward`. `reward` includes their sum.
    """

    task: Task
    nodes: list[Node] = field(default_factory=list)
    max_tokens: int | None = None
    truncated: bool = False
    reward: float | None = None
    rewards: dict[str, float] = field(default_factory=dict)
    error: Failure | None = None
    info: dict[str, object] = field(default_factory=dict)
    turn_rewards: dict[int, float] = field(default_factory=dict)
    _out_of_turns: bool = field(default=False, init=False, repr=False)
    _reward_seconds: dict[str, float] = field(default_factory=dict, init=False, repr=False)

    @property
    def messages(self) -> list[Message]:
        """Copies of the messages from the root to the newest node."""
        return [
            Message(self.nodes[index].message) for index in path_to(self, len(self.nodes) - 1 if self.nodes else None)
        ]

    @property
    def reply(self) -> str:
        """The last assistant text, or "" if there is none."""
        node = self.nodes[-1] if self.nodes else None
        while node and node.message.role != "assistant":
            node = None if node.parent is None else self.nodes[node.parent]
        return node.message.content if node else ""

    @property
    def sampled_tokens(self) -> int:
        return sum(int(np.count_nonzero(node.sampled_mask)) for node in self.nodes)

    @property
    def branches(self) -> list[Branch]:
        """One token sequence per leaf, oldest first."""
        parents = {node.parent for node in self.nodes}
        seen: set[int] = set()
        branches = []
        for leaf in (index for index in range(len(self.nodes)) if index not in parents):
            path = path_to(self, leaf)
            nodes = tuple(self.nodes[index] for index in path)
            sampled = np.concatenate([node.sampled_mask for node in nodes])
            new = np.repeat([index not in seen for index in path], [len(node.token_ids) for node in nodes])
            token_ids = np.concatenate([node.token_ids for node in nodes])
            logprobs = np.concatenate([node.logprobs for node in nodes])
            branches.append(Branch(nodes, token_ids, sampled, sampled & new, logprobs))
            seen.update(path)
        return branches


@dataclass(frozen=True)
class Group:
    """The rollouts of one task, from which advantages are computed. `env` is the environment's name.

    A group is `replaced` if dynamic sampling left it out of training and sampled another.
    """

    env: str
    traces: list[Trace]
    replaced: bool = False

    @property
    def spread(self) -> float | None:
        """The standard deviation of the rewards: exactly 0 if they are equal, and None without two to compare."""
        rewards = [trace.reward for trace in self.traces if trace.reward is not None]
        if len(rewards) < 2:
            return None
        # Shift so that equal rewards give exactly 0, despite rounding in the mean.
        shifted = [reward - rewards[0] for reward in rewards]
        return math.dist(shifted, [sum(shifted) / len(shifted)] * len(shifted)) / math.sqrt(len(shifted))


def node_of(
    parent: int | None,
    message: Message,
    given: Sequence[int] = (),
    sampled: Completion | None = None,
    images: Sequence[ImageSpan] = (),
) -> Node:
    """A node of the tokens that the model was given, followed by those that it sampled after seeing `images`."""
    token_ids = np.array([*given, *sampled.token_ids] if sampled else given, dtype=np.int32)
    mask, logprobs = np.zeros(len(token_ids), dtype=np.bool_), np.zeros(len(token_ids), dtype=np.float32)
    if sampled is None:
        return Node(parent, message, token_ids, mask, logprobs)
    drawn = np.array(sampled.logprobs, dtype=np.float32)
    if len(drawn) != len(sampled.token_ids) or not np.isfinite(drawn).all():
        raise RolloutError("The sampler returned a token without a finite log-probability.")
    mask[len(given) :], logprobs[len(given) :] = True, drawn
    draws = sampled.kept, sampled.routing, sampled.allowed, images
    return Node(parent, message, token_ids, mask, logprobs, tuple(sampled.versions), *draws)


def kept_tokens(node: Node) -> Sequence[Sequence[int]]:
    """For each sampled token, those that top-p, top-k and min-p left to draw it from. Empty without those."""
    return node._kept


def allowed_tokens(branch: Branch) -> Masks:
    """For each trained token, what a grammar allowed. Empty if no reply of the branch had a grammar."""
    if not any(node._allowed for node in branch.nodes):
        return []
    masks = (expanded(node._allowed) or [UNCONSTRAINED] * int(node.sampled_mask.sum()) for node in branch.nodes)
    return deduplicated(compress(chain(*masks), branch.trained_mask[branch.sampled_mask]))


def images_of(branch: Branch) -> Sequence[ImageSpan]:
    """The images that come before the branch's last reply."""
    return next((node._images for node in reversed(branch.nodes) if node._images), ())


def routing_of(branch: Branch) -> Routing | None:
    """The experts that the sampler chose for each token of the branch, if it reported any."""
    routing, end = None, 0
    for node in branch.nodes:
        end += len(node.token_ids)
        if (own := node._routing) is not None:
            if routing is None:
                routing = np.full((len(branch.token_ids), *own.shape[1:]), -1, dtype=np.int16)
            routing[end - 1 - len(own) : end - 1] = own
    return routing


def reward_seconds(trace: Trace) -> dict[str, float]:
    """The seconds that each reward took. The code that scores the trace fills this in."""
    return trace._reward_seconds


def truncation_of(trace: Trace) -> Literal["tokens", "turns"] | None:
    """Which limit cut the rollout off. "tokens" is that of a reply, or of the context."""
    return None if not trace.truncated else "turns" if trace._out_of_turns else "tokens"


def mark_out_of_turns(trace: Trace) -> None:
    trace.truncated = trace._out_of_turns = True


def add_node(trace: Trace, node: Node) -> int:
    """Append a node, and return its index."""
    trace.nodes.append(node)
    return len(trace.nodes) - 1


def graft(trace: Trace, messages: Sequence[Message], token_ids: Sequence[int], parent: int | None = None) -> int | None:
    """Find or add the path with these messages and exactly these tokens, and return its last node.

    A template renders a conversation as a whole, so the last of the new messages holds all the new tokens.
    With a `parent`, the messages and tokens are those that follow that node.
    """
    children = defaultdict(list)
    for index in range(parent or 0, len(trace.nodes)):
        children[trace.nodes[index].parent].append(index)
    rest = np.array(token_ids, dtype=np.int32)
    for place, message in enumerate(messages, start=1):
        is_last = place == len(messages)
        fitting = {
            len(node.token_ids): index
            for index in children[parent]
            if (node := trace.nodes[index]).message == message
            and np.array_equal(node.token_ids, rest if is_last else rest[: len(node.token_ids)])
        }
        if fitting:
            parent, rest = fitting[max(fitting)], rest[max(fitting) :]
        else:
            parent = add_node(
                trace, node_of(parent, message, token_ids[len(token_ids) - len(rest) :] if is_last else ())
            )
    return parent


def path_to(trace: Trace, index: int | None) -> list[int]:
    """The indices of the nodes from a root down to this one."""
    indices = []
    while index is not None:
        indices.append(index)
        index = trace.nodes[index].parent
    return indices[::-1]


def split_prompt(trace: Trace) -> tuple[list[Message], list[Message]]:
    """`trace.messages` before the model's first reply, and from it on. A prompt's worked examples are not replies."""
    messages, given = trace.messages, as_messages(trace.task.prompt)
    # Images are not compared, because a task has them in any form, and a saved trace in another encoding.
    asked, sent = ([replace_images(each, lambda _: {}) for each in side] for side in (given, messages[: len(given)]))
    start = len(given) if sent == asked else 0
    first = next((index for index in range(start, len(messages)) if messages[index].role == "assistant"), len(messages))
    return messages[:first], messages[first:]
