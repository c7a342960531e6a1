"""Which token each slot of the cache holds."""

from collections import OrderedDict

ROOT = -1


class PrefixTree:
    """A tree with one token a slot, so any two sequences share the slots of their common prefix.

    A slot that no sequence holds keeps its content for whoever comes next, until its space is needed.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slot_of: dict[tuple[int, int], int] = {}
        self._edges: list[tuple[int, int]] = []  # each slot's parent and token
        self._holders: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest idle first

    @property
    def free(self) -> int:
        """The slots that no sequence holds."""
        return self.capacity - len(self._edges) + len(self._idle)

    def hold(self, parent: int, token: int) -> tuple[int, bool]:
        """The slot for `token` after the held slot `parent`, and whether its content is yet to be computed."""
        edge = (parent, token)
        if (slot := self._slot_of.get(edge)) is not None:
            self._idle.pop(slot, None)
            self._holders[slot] += 1
            return slot, False
        if len(self._edges) < self.capacity:
            slot = len(self._edges)
            self._edges.append(edge)
            self._holders.append(1)
        else:
            slot, _ = self._idle.popitem(last=False)
            del self._slot_of[self._edges[slot]]
            self._edges[slot], self._holders[slot] = edge, 1
        self._slot_of[edge] = slot
        return slot, True

    def release(self, path: list[int]) -> None:
        """Let go of a path from the root. Children go idle before their parents, and so are evicted before them."""
        for slot in reversed(path):
            self._holders[slot] -= 1
            if not self._holders[slot]:
                self._idle[slot] = None

    def needed(self, tokens: list[int]) -> int:
        """How many free slots holding this sequence would take."""
        slot = ROOT
        for depth, token in enumerate(tokens):
            slot = self._slot_of.get((slot, token), ROOT)
            if slot == ROOT or not self._holders[slot]:
                return len(tokens) - depth
        return 0
