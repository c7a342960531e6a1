"""Pack samples into micro-batches of prefix trees, so that a shared prefix runs once, and split them across ranks."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from strop.core.batch import Logprobs, Sample
from strop.core.masks import UNCONSTRAINED, Mask, expanded
from strop.core.sampler import Routing, cache_keys

PASS_COST = 32  # the overhead of one more micro-batch, in tokens
EXCESS_COST = 1 / 16  # the cost of each token beyond the usual size of a micro-batch
MIN_PREFIX = 1 / 16  # a prefix that is a smaller part of a micro-batch than this is not worth a pass of its own


@dataclass(frozen=True, eq=False)
class Prefix:
    """The positions of tokens that several consecutive micro-batches share, and that run once for all of them."""

    start: int
    end: int


class PrefixOverhead(NamedTuple):
    """The extra memory that keeping a `Prefix` between micro-batches takes, in units of one token's activations."""

    per_token: float
    per_prefix: float = 0.0


@dataclass(frozen=True)
class Pack:
    """A packed micro-batch: the prefix trees of `samples`, with their tokens in depth-first order.

    The targets are the tokens that get a loss, listed sample by sample. For each target, `logit_indices` is the index
    in `tokens` of the token whose logits predict it. `shared` counts each sample's tokens that an earlier one has too.
    `prefixes` cover the first of `tokens` in turn, and leave at least one token of each sample.
    """

    samples: Sequence[Sample]
    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    logit_indices: NDArray[np.int64]
    shared: Sequence[int]
    prefixes: tuple[Prefix, ...] = ()

    @property
    def targets(self) -> NDArray[np.int64]:
        parts = [each.token_ids[each.trained] if each.targets is None else each.targets for each in self.samples]
        return np.concatenate(parts).astype(np.int64)

    @property
    def keys(self) -> NDArray[np.integer]:
        """The `cache_keys` of the tokens."""
        return np.concatenate([input_keys(each)[start:] for each, start in zip(self.samples, self.shared, strict=True)])

    @property
    def sequences(self) -> NDArray[np.int64]:
        """For each target, the index of its sequence, from 0."""
        keys = [sample.sequence if sample.sequence >= 0 else -1 - index for index, sample in enumerate(self.samples)]
        return np.unique(keys, return_inverse=True)[1].repeat([len(sample.trained) for sample in self.samples])

    @property
    def last(self) -> NDArray[np.bool_]:
        """For each target, whether it ends its sample."""
        return np.concatenate([sample.trained == sample.trained[-1] for sample in self.samples])

    @property
    def kept(self) -> tuple[NDArray[np.int32], NDArray[np.int32]] | None:
        """If the sampler drew the targets from parts of the vocabulary, those parts in turn, and their sizes."""
        return None if self.samples[0].kept_ids is None else (self.column("kept_ids"), self.column("kept_counts"))

    @property
    def allowed(self) -> list[Mask]:
        """For each target, what a grammar allowed. Empty if no sample had a grammar."""
        if not any(sample.allowed for sample in self.samples):
            return []
        return [mask for each in self.samples for mask in expanded(each.allowed) or [UNCONSTRAINED] * len(each.trained)]

    @property
    def routing(self) -> Routing | None:
        """The sampler's choice of experts for each token. A shared token has that of the first sample with it."""
        shape = next((sample.routing.shape[1:] for sample in self.samples if sample.routing is not None), None)
        if shape is None:
            return None
        parts = []
        for sample, start in zip(self.samples, self.shared, strict=True):
            end = sample.trained[-1]
            parts.append(np.full((end - start, *shape), -1) if sample.routing is None else sample.routing[start:end])
        return np.concatenate(parts, dtype=np.int16)

    def column(self, name: str) -> NDArray[Any]:
        """Concatenate one per-target field of the samples."""
        return np.concatenate([getattr(sample, name) for sample in self.samples])

    def earlier(self) -> Logprobs:
        """For each target, the log-probabilities that its sample kept from an earlier pass."""
        return {name: np.concatenate([each.earlier[name] for each in self.samples]) for name in self.samples[0].earlier}

    def by_sample(self, values: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        """Split a value for each target into an array for each sample."""
        return np.split(values, np.cumsum([len(sample.trained) for sample in self.samples])[:-1])


def pack(
    samples: Sequence[Sample],
    max_tokens: int,
    usual_tokens: int | None = None,
    prefix_overhead: Callable[[], PrefixOverhead] | None = None,
) -> list[Pack]:
    """Pack micro-batches of at most `max_tokens` tokens. A longer sequence gets a micro-batch to itself.

    `usual_tokens` is a soft limit. A micro-batch exceeds it only if that avoids computing a shared prefix twice.

    With `prefix_overhead`, the micro-batches of a tree that is too large for one get `prefixes`. The overhead counts
    towards `max_tokens`. It is asked for only if there is such a tree.
    """
    sequences, lengths, shared = _sequences(samples)
    # A sample keeps its last token out of any prefix, so that no micro-batch is empty.
    stems = [min(_common_prefix(input_keys(each[0]), input_keys(sample)[:-1]) for sample in each) for each in sequences]
    common = [0, *map(min, shared[1:], stems, stems[1:])]
    planner = _Planner(lengths, shared, common, usual_tokens or max_tokens, prefix_overhead)
    packs = []
    for start, end, prefixes in planner.plan(0, len(sequences), (), max_tokens):
        ordered, _, depths = _depth_first(list(chain(*sequences[start:end])))
        packs.append(replace(_lay_out(ordered, depths), prefixes=prefixes))
    return packs


class _Part(NamedTuple):
    """A planned micro-batch: a range of sequences, and their prefixes."""

    start: int
    end: int
    prefixes: tuple[Prefix, ...]


@dataclass(frozen=True)
class _Planner:
    """`lengths` and `shared` are from `_sequences`. All samples of sequences i − 1 and i share `common[i]` tokens.

    The methods take a range of sequences, the prefixes that they already have, and the room for tokens after those.
    """

    lengths: list[int]
    shared: list[int]
    common: list[int]
    usual_tokens: int
    prefix_overhead: Callable[[], PrefixOverhead] | None

    def plan(self, start: int, end: int, prefixes: tuple[Prefix, ...], room: float) -> list[_Part]:
        parts = []
        for tree in list(self._large_trees(start, end, prefixes, room, _depth(prefixes))):
            parts += self._cut(start, tree[0].start, prefixes, room) + tree
            start = tree[-1].end
        return parts + self._cut(start, end, prefixes, room)

    def _large_trees(
        self, start: int, end: int, prefixes: tuple[Prefix, ...], room: float, tried: int
    ) -> Iterator[list[_Part]]:
        """A plan for each subtree that does not fit, and that gains from a prefix which ends well after `tried`."""
        if self.prefix_overhead is None or start == end:
            return
        depth, least = _depth(prefixes), tried + MIN_PREFIX * max(self.usual_tokens, *self.lengths[start:end])
        roots = [index for index in range(start + 1, end) if self.common[index] < least]
        for first, last in pairwise([start, *roots, end]):
            if last - first == 1 or self._tokens(first, last) - depth <= room:
                continue
            prefix = Prefix(depth, min(self.common[first + 1 : last]))
            per_token, per_prefix = self.prefix_overhead()
            left = room - (prefix.end - depth) * (1 + per_token) - per_prefix
            fits = max(self.lengths[first:last]) - prefix.end <= left
            parts = self.plan(first, last, (*prefixes, prefix), left) if fits else []
            if parts and self._cost(parts) < self._cost(self._cut(first, last, prefixes, room)):
                yield parts
            else:
                yield from self._large_trees(first, last, prefixes, room, prefix.end)

    def _cut(self, start: int, end: int, prefixes: tuple[Prefix, ...], room: float) -> list[_Part]:
        """Micro-batches with no further prefixes."""
        lengths, shared = ([each - _depth(prefixes) for each in row[start:end]] for row in (self.lengths, self.shared))
        cuts = _best_cuts(lengths, shared, int(room), self.usual_tokens)
        return [_Part(start + first, start + last, prefixes) for first, last in pairwise(cuts)]

    def _tokens(self, start: int, end: int) -> int:
        return sum(self.lengths[start:end]) - sum(self.shared[start + 1 : end])

    def _cost(self, parts: Sequence[_Part]) -> int:
        passes = [self._tokens(start, end) - _depth(prefixes) for start, end, prefixes in parts]
        passes += [prefix.end - prefix.start for prefix in {prefix for part in parts for prefix in part.prefixes}]
        return sum(passes) + PASS_COST * len(passes)


def _depth(prefixes: Sequence[Prefix]) -> int:
    return prefixes[-1].end if prefixes else 0


def pack_padded(samples: Sequence[Sample], max_tokens: int) -> list[Pack]:
    """For a model that cannot share prefixes, and pads its sequences to one length. `max_tokens` counts the padding."""
    batches: list[list[Sample]] = []
    for together in sorted(_sequences(samples)[0], key=_longest, reverse=True):
        if not batches or (len(batches[-1]) + len(together)) * _longest(batches[-1]) > max_tokens:
            batches.append([])
        batches[-1] += together
    return [_lay_out(batch, [0] * len(batch)) for batch in batches]


def _longest(samples: Sequence[Sample]) -> int:
    return max(int(sample.trained[-1]) for sample in samples)


def unshared(pack: Pack) -> Pack:
    """The same micro-batch without prefix sharing. The targets keep their order."""
    return _lay_out(pack.samples, [0] * len(pack.samples))


def split_across_ranks(samples: Sequence[Sample], ranks: int) -> list[list[Sample]]:
    """Split the samples in depth-first order, so that the busiest rank has as few tokens as possible."""
    sequences, lengths, shared = _sequences(samples)

    def starts(max_tokens: int) -> list[int]:
        found: list[int] = []
        tokens = 0
        for index, length in enumerate(lengths):
            tokens += length - shared[index]
            if not found or tokens > max_tokens:
                found.append(index)
                tokens = length
        return found

    least = bisect_left(range(sum(lengths)), True, max(lengths, default=0), key=lambda n: len(starts(n)) <= ranks)
    shares = [list(chain(*sequences[start:end])) for start, end in pairwise([*starts(least), len(sequences)])]
    return shares + [[] for _ in range(ranks - len(shares))]


def _sequences(samples: Sequence[Sample]) -> tuple[list[list[Sample]], list[int], list[int]]:
    """Group the samples that must share a micro-batch (those with the same `sequence`), in depth-first order.

    Returns the groups, each one's token count, and how many tokens it shares with the previous group. The last may be
    an underestimate.
    """
    together = defaultdict(list)
    for index, sample in enumerate(_depth_first(samples)[0]):
        together[sample.sequence if sample.sequence >= 0 else -1 - index].append(sample)
    trees = [_depth_first(members) for members in together.values()]
    sequences = [ordered for ordered, _, _ in trees]
    shared = [_common_prefix(input_keys(before[-1]), input_keys(after[0])) for before, after in pairwise(sequences)]
    return sequences, [sum(lengths) - sum(inner) for _, lengths, inner in trees], [0, *shared]


def _depth_first(samples: Sequence[Sample]) -> tuple[list[Sample], list[int], list[int]]:
    """The samples in depth-first order, each one's length, and how many tokens it shares with the previous one."""
    # Sorting lexicographically gives the prefix tree's depth-first order. Of all the earlier samples, the one just
    # before a sample shares the longest prefix with it.
    keys = {sample: input_keys(sample) for sample in samples}
    ordered = sorted(samples, key=lambda sample: keys[sample].tobytes())
    inputs = [keys[sample] for sample in ordered]
    shared = [0, *(_common_prefix(before, after) for before, after in pairwise(inputs))]
    return ordered, [len(tokens) for tokens in inputs], shared


def input_keys(sample: Sample) -> NDArray[np.integer]:
    """The `cache_keys` of the tokens that the model must run. The last trained token is only a target."""
    return cache_keys(sample.token_ids[: sample.trained[-1]], sample.images)


def _common_prefix(first: NDArray[np.integer], second: NDArray[np.integer]) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _best_cuts(lengths: list[int], shared: list[int], max_tokens: int, usual_tokens: int) -> list[int]:
    """The cheapest boundaries of micro-batches, by dynamic programming. A prefix that spans a cut runs twice."""
    cost, previous = [0.0], [0]
    for end in range(1, len(lengths) + 1):
        options: list[tuple[float, int]] = []
        later_tokens = 0
        for start in reversed(range(end)):
            tokens = lengths[start] + later_tokens
            if options and tokens > max_tokens:
                break
            excess = max(tokens - usual_tokens, 0)
            options.append((cost[start] + shared[start] + PASS_COST + EXCESS_COST * excess, start))
            later_tokens += lengths[start] - shared[start]
        cost.append(min(options)[0])
        previous.append(min(options)[1])
    cuts = [len(lengths)]
    while cuts[-1]:
        cuts.append(previous[cuts[-1]])
    return cuts[::-1]


def _lay_out(samples: Sequence[Sample], shared: list[int]) -> Pack:
    tokens, positions, indices = [], [], []
    path, count = np.zeros(0, dtype=np.int64), 0
    for sample, depth in zip(samples, shared, strict=True):
        new = sample.token_ids[depth : sample.trained[-1]]
        path = np.concatenate([path[:depth], np.arange(count, count + len(new))])
        count += len(new)
        tokens.append(new.astype(np.int64))
        positions.append(np.arange(depth, len(path)))
        indices.append(path[sample.trained - 1])
    return Pack(samples, np.concatenate(tokens), np.concatenate(positions), np.concatenate(indices), shared)


_ZERO = np.zeros(1, dtype=np.float32)
PADDING = _lay_out([Sample(np.zeros(2, dtype=np.int32), np.ones(1, dtype=np.intp), _ZERO, _ZERO, _ZERO)], [0])
"""A dummy micro-batch, for a rank that has fewer than the others."""
