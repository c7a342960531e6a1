"""Scheduling for hybrid models, whose recurrent layers have a state that is too large to keep for every token."""

from collections import Counter, OrderedDict

from strop.inference.engine.scheduler import ROOT, ScheduledBatch, Scheduler, latest_slot
from strop.inference.engine.sequence import Sequence

MIN_SHARED_TOKENS = 64  # a prefix that two different prompts share gets a snapshot if it is this long


class HybridScheduler(Scheduler):
    """A state is kept after each running sequence's latest token, and as a snapshot where a prompt or a reply ended.

    A sequence can continue only from a kept state, so it computes the tokens after the deepest one again. Each state is
    known by the cache slot of the token that it follows, and is stored in a row of the cache. Row 0 stays zero.
    """

    def __init__(self, capacity: int, max_sequences: int, tokens_per_pass: int, state_rows: int) -> None:
        # In one pass, each sequence may read one row and write another.
        super().__init__(capacity, min(max_sequences, (state_rows - 1) // 2), tokens_per_pass)
        self._state_rows = state_rows
        self._rows = {ROOT: 0}
        self._snapshots: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._spans: list[tuple[int, int]] = []  # in this batch, the slot before each span and the span's last slot
        self._pending: dict[int, int] = {}  # the last slots again, each with its index in the batch

    def schedule(self) -> ScheduledBatch:
        self._spans, self._pending = [], {}
        batch = super().schedule()
        batch.state_rows = self._assign_rows()
        return batch

    def remove(self, seq: Sequence) -> None:
        if seq in self.running:
            self._keep(latest_slot(seq))
        super().remove(seq)

    def reset_cache(self) -> None:
        super().reset_cache()
        self._rows, self._snapshots = {ROOT: 0}, OrderedDict()

    def _extend(self, seq: Sequence, batch: ScheduledBatch) -> None:
        """The last token has a pass of its own, so that equal prompts can start from a snapshot just before it."""
        shared = self._skip_to_deepest_state(seq)
        before, last = latest_slot(seq), len(seq.tokens) - 1
        room = self._tokens_per_pass - len(batch.tokens)
        if before in self._pending or room <= 0:
            return
        if seq.cached == last:
            self._decode(seq, batch)
            return
        end = shared if shared - seq.cached >= MIN_SHARED_TOKENS else last
        count = min(end - seq.cached, room)
        self._add_span(seq, count, batch)
        if seq.cached == end:
            self._keep(latest_slot(seq))

    def _decode(self, seq: Sequence, batch: ScheduledBatch) -> None:
        if self.tree.find(latest_slot(seq), seq.keys[-1]) in self._pending:  # an equal sequence is in this batch
            self._acquire_next(seq)
        else:
            self._add_span(seq, 1, batch)
        batch.ready.append(seq)
        batch.ready_indices.append(self._pending[latest_slot(seq)])

    def _add_span(self, seq: Sequence, count: int, batch: ScheduledBatch) -> None:
        before, unscored = latest_slot(seq), seq.unscored
        for position in range(seq.cached, seq.cached + count):
            if position in unscored:
                batch.scored.append((seq, seq.tokens[position + 1]))
                batch.scored_indices.append(len(batch.tokens))
            batch.tokens.append(seq.tokens[position])
            self._acquire_next(seq)
        batch.add_span(seq, count, seq.slots[: seq.cached])
        self._spans.append((before, latest_slot(seq)))
        self._pending[latest_slot(seq)] = len(batch.tokens) - 1

    def _skip_to_deepest_state(self, seq: Sequence) -> int:
        """Also returns how many of the tokens that could be skipped are in the prefix tree."""
        limit = seq.unscored.start if seq.unscored else len(seq.tokens) - 1
        slot, shared, deepest = latest_slot(seq), seq.cached, seq.cached
        while shared < limit and (child := self.tree.find(slot, seq.keys[shared])) is not None:
            slot, shared = child, shared + 1
            if slot in self._rows or slot in self._pending:
                deepest = shared
        if deepest > seq.cached:
            while seq.cached < deepest:
                self._acquire_next(seq)
            self._keep(latest_slot(seq))
        return shared

    def _acquire_next(self, seq: Sequence) -> None:
        slot, new = self.tree.acquire(latest_slot(seq), seq.keys[seq.cached])
        if new:  # any state there belongs to the token that was evicted
            self._rows.pop(slot, None)
            self._snapshots.pop(slot, None)
        seq.slots[seq.cached] = slot
        seq.cached += 1

    def _keep(self, slot: int) -> None:
        if slot != ROOT:
            self._snapshots[slot] = None
            self._snapshots.move_to_end(slot)

    def _assign_rows(self) -> list[tuple[int, int]]:
        """The row that each span reads, and the row that it writes: the same one, if nothing else needs its state."""
        sources = [self._rows[before] for before, _ in self._spans]
        readers, needed = Counter(sources), {ROOT, *map(latest_slot, self.running)}
        kept = (needed | self._snapshots.keys()) - self._pending.keys()
        self._rows = {slot: row for slot, row in self._rows.items() if slot in kept}
        held = set(self._rows.values())
        free = (row for row in range(self._state_rows) if row not in held and row not in readers)
        targets = []
        for source in sources:
            in_place = readers[source] == 1 and source not in held
            targets.append(source if in_place else next(free, None) or self._evict(needed, readers))
        self._rows |= {last: target for (_, last), target in zip(self._spans, targets, strict=True)}
        return list(zip(sources, targets, strict=True))

    def _evict(self, needed: set[int], readers: Counter[int]) -> int:
        """Drop the least recently used snapshot that this batch can do without, and return its row."""
        slot = next(s for s in self._snapshots if s in self._rows and s not in needed and self._rows[s] not in readers)
        del self._snapshots[slot]
        return self._rows.pop(slot)
