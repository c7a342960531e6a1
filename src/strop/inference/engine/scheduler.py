"""Decide which tokens the next forward pass computes, and which cache slots hold them."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from strop.inference.engine.sequence import Sequence

ROOT = -1


class PrefixTree:
    """The allocator of KV cache slots: a prefix cache with one token in each slot, shared by reference count.

    A slot that no sequence uses keeps its content for later requests, until it is evicted, least recently used first.
    Tokens are matched by their `cache_keys`, which are their ids except in an image.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slot_of: dict[tuple[int, int], int] = {}
        self._edges: list[tuple[int, int]] = []  # each slot's parent and key
        self._ref_counts: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def free(self) -> int:
        """The number of slots that no sequence uses."""
        return self.capacity - len(self._edges) + len(self._evictable)

    def find(self, parent: int, key: int) -> int | None:
        return self._slot_of.get((parent, key))

    def acquire(self, parent: int, key: int) -> tuple[int, bool]:
        """Take a reference to the slot for `key` after `parent`. Also returns whether its token must be computed."""
        edge = (parent, key)
        if (slot := self._slot_of.get(edge)) is not None:
            self._evictable.pop(slot, None)
            self._ref_counts[slot] += 1
            return slot, False
        if len(self._edges) < self.capacity:
            slot = len(self._edges)
            self._edges.append(edge)
            self._ref_counts.append(1)
        else:
            slot, _ = self._evictable.popitem(last=False)
            del self._slot_of[self._edges[slot]]
            self._edges[slot], self._ref_counts[slot] = edge, 1
        self._slot_of[edge] = slot
        return slot, True

    def release(self, path: list[int]) -> None:
        """Release a path from the root. Children are released first, so they are evicted before their parents."""
        for slot in reversed(path):
            self._ref_counts[slot] -= 1
            if not self._ref_counts[slot]:
                self._evictable[slot] = None

    def slots_needed(self, keys: list[int]) -> int:
        """How many free slots this sequence would take."""
        slot = ROOT
        for depth, key in enumerate(keys):
            slot = self._slot_of.get((slot, key), ROOT)
            if slot == ROOT or not self._ref_counts[slot]:
                return len(keys) - depth
        return 0


@dataclass
class ScheduledBatch:
    """The input of one forward pass: each distinct token to prefill or decode.

    - `spans` splits `tokens` by sequence. Each entry is the number of that sequence's tokens in this batch, and the
      cache slots of all its tokens so far. `owners` has the sequences.
    - Sequence `ready[i]` samples its next token from the logits at `ready_indices[i]`.
    - `scored` is for `prompt_logprobs`. `scored[i]` is a (sequence, prompt token) pair, and that token's
      log-probability comes from the logits at `scored_indices[i]`.
    - `state_rows` is for hybrid models. For each span, it has the rows of the recurrent state before and after it.
    - `drafts` maps an index and a guess at the next token to the index at which that draft token is computed.
    """

    tokens: list[int] = field(default_factory=list)
    spans: list[tuple[int, NDArray[np.int64]]] = field(default_factory=list)
    ready: list[Sequence] = field(default_factory=list)
    ready_indices: list[int] = field(default_factory=list)
    scored: list[tuple[Sequence, int]] = field(default_factory=list)
    scored_indices: list[int] = field(default_factory=list)
    state_rows: list[tuple[int, int]] = field(default_factory=list)
    index_of_slot: dict[int, int] = field(default_factory=dict)
    drafts: dict[tuple[int, int], int] = field(default_factory=dict)
    owners: list[Sequence] = field(default_factory=list)

    def add_span(self, seq: Sequence, count: int, slots: NDArray[np.int64]) -> None:
        self.spans.append((count, slots))
        self.owners.append(seq)


def latest_slot(seq: Sequence) -> int:
    """The slot of the sequence's last cached token."""
    return int(seq.slots[seq.cached - 1]) if seq.cached else ROOT


class Scheduler:
    """First come, first served, with chunked prefill. When the KV cache is full, the newest sequence is preempted."""

    def __init__(self, capacity: int, max_sequences: int, tokens_per_pass: int) -> None:
        self.tree = PrefixTree(capacity)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # oldest first
        self._max_sequences = max_sequences
        self._tokens_per_pass = tokens_per_pass

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def schedule(self) -> ScheduledBatch:
        while sum(len(seq.tokens) - seq.cached for seq in self.running) > self.tree.free:
            self._preempt()
        batch = ScheduledBatch()
        for seq in self.running:
            self._extend(seq, batch)
        while self.waiting and len(self.running) < self._max_sequences and len(batch.tokens) < self._tokens_per_pass:
            # Leave a slot for each running sequence's next token, or the new one would be preempted at once.
            if self.tree.slots_needed(self.waiting[0].keys) + len(self.running) > self.tree.free:
                break
            seq = self.waiting.popleft()
            self.running[seq] = None
            self._extend(seq, batch)
        return batch

    def remove(self, seq: Sequence) -> None:
        if seq in self.running:
            del self.running[seq]
            self.tree.release(seq.slots[: seq.cached].tolist())
            seq.cached = 0
        elif seq in self.waiting:
            self.waiting.remove(seq)

    def reset_cache(self) -> None:
        """Empty the KV cache. Running sequences keep their tokens, and are prefilled again."""
        while self.running:
            self._preempt()
        self.tree = PrefixTree(self.tree.capacity)

    def _preempt(self) -> None:
        newest = next(reversed(self.running))
        self.remove(newest)
        self.waiting.appendleft(newest)

    def _extend(self, seq: Sequence, batch: ScheduledBatch) -> None:
        """Schedule the sequence's uncached tokens, except those that another sequence has put in this batch."""
        first_index, unscored = len(batch.tokens), seq.unscored
        slot = latest_slot(seq)
        while seq.cached < len(seq.tokens) and (
            len(batch.tokens) < self._tokens_per_pass or seq.cached in seq.indivisible
        ):
            token = seq.tokens[seq.cached]
            slot, new = self.tree.acquire(slot, seq.keys[seq.cached])
            seq.slots[seq.cached] = slot
            scored = seq.cached in unscored
            seq.cached += 1
            last = seq.cached == len(seq.tokens)
            # Logits are not cached, so a cached token is recomputed if its logits are needed. Once one token of a
            # sequence is scheduled, all its later tokens are too, because a span must be contiguous.
            if new or len(batch.tokens) > first_index or ((last or scored) and slot not in batch.index_of_slot):
                batch.index_of_slot[slot] = len(batch.tokens)
                batch.tokens.append(token)
            if scored:
                batch.scored.append((seq, seq.tokens[seq.cached]))
                batch.scored_indices.append(batch.index_of_slot[slot])
            if last:
                batch.ready.append(seq)
                batch.ready_indices.append(batch.index_of_slot[slot])
        if len(batch.tokens) > first_index:
            batch.add_span(seq, len(batch.tokens) - first_index, seq.slots[: seq.cached])
