"""Speculative decoding by n-gram lookup, in the rows that a small batch leaves spare.

A draft token is a guess at a sequence's next token, and is computed in the same pass. The real token is then drawn as
usual. If it equals the guess, the logits after it are already there, and the sequence draws again without another pass.
So drafts change no token and no log-probability.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strop.inference.engine.scheduler import PrefixTree, ScheduledBatch
from strop.inference.engine.sequence import Sequence

FREE_ROWS = 8  # on a CPU, a pass of up to this many tokens takes about as long as reading the weights
ATTENDED_TOKENS = 2**14  # attending to this many tokens takes about as long too
MIN_CHANCE = 0.25  # of a draft token being used
LONGEST_MATCH = 4
RATE_STEP = 1 / 8  # of the moving averages of acceptance
KEPT_REPLIES = 256


@dataclass(frozen=True)
class Guess:
    """`token` followed the last `matched` tokens of `text` before. `text` has a character for each token.

    `slots` holds `text` in the cache, and its last token is at `index` in the batch. `chance` is that of this guess and
    all those before it being right.
    """

    seq: Sequence
    text: str
    slots: NDArray[np.int64]
    index: int
    token: int
    matched: int
    chance: float


class Drafter:
    """Guesses from a sequence's own tokens, and from the other replies to the same prompt.

    Every guess is scored, even if it is not computed. Drafts begin only once guesses of their kind have proved right.
    """

    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._acceptance = [0.0] * (LONGEST_MATCH + 1)  # by the length of the match
        self._replies: deque[tuple[int, str]] = deque(maxlen=KEPT_REPLIES)  # each with the hash of its prompt
        self._unscored: dict[int, Guess] = {}  # by index in the batch

    def extend(self, batch: ScheduledBatch, max_tokens: int) -> None:
        """Add the likeliest draft tokens to the batch. Their cache slots are left evictable, for `schedule` to find."""
        self._unscored, rows = {}, min(FREE_ROWS, max_tokens)
        if len(batch.tokens) >= rows:
            return
        distinct = dict(zip(batch.ready_indices, batch.ready, strict=True))
        replies = [*self._replies, *map(_reply, distinct.values())]
        others = {seq: [text for key, text in reversed(replies) if key == seq.prompt_hash] for seq in distinct.values()}
        for index, seq in distinct.items():
            self._guess(seq, seq.text(), seq.slots[: seq.cached], index, 1.0, others[seq])

        attended = sum(seq.cached for seq in distinct.values())
        min_chance = max(MIN_CHANCE, attended / (attended + ATTENDED_TOKENS))  # a draft's attention is not free
        acquired: list[int] = []
        extended: set[int] = set()
        while len(batch.tokens) < rows and self._tree.free:
            candidates = (guess for index, guess in self._unscored.items() if index not in extended)
            best = max(candidates, key=lambda guess: guess.chance, default=None)
            if best is None or best.chance < min_chance:
                break
            extended.add(best.index)
            acquired.append(self._tree.acquire(int(best.slots[-1]), best.token)[0])
            slots = np.append(best.slots, acquired[-1])
            batch.drafts[best.index, best.token] = index = len(batch.tokens)
            batch.tokens.append(best.token)
            batch.add_span(best.seq, 1, slots)
            self._guess(best.seq, best.text + chr(best.token), slots, index, best.chance, others[best.seq])
        self._tree.release(acquired)

    def observe(self, seq: Sequence, index: int) -> None:
        """The sequence's newest token was drawn from the logits at `index`."""
        if guess := self._unscored.pop(index, None):
            right = guess.token == seq.tokens[-1]
            self._acceptance[guess.matched] += RATE_STEP * (right - self._acceptance[guess.matched])
        if seq.completion.finish_reason:
            self._replies.append(_reply(seq))

    def _guess(
        self, seq: Sequence, text: str, slots: NDArray[np.int64], index: int, chance: float, others: list[str]
    ) -> None:
        if len(text) + 1 >= len(seq.slots):  # the next token is the last, so nothing is drawn after it
            return
        for matched in range(min(LONGEST_MATCH, len(text)), 0, -1):
            for source in (text, *others):
                if (start := source.rfind(text[-matched:], 0, -1)) >= 0:
                    if (token := ord(source[start + matched])) not in seq.stop_ids:
                        chance *= self._acceptance[matched]
                        self._unscored[index] = Guess(seq, text, slots, index, token, matched, chance)
                    return


def _reply(seq: Sequence) -> tuple[int, str]:
    """It begins with the end of the prompt, so that its first tokens can be matched too."""
    return seq.prompt_hash, "".join(map(chr, seq.tokens[-len(seq.completion.token_ids) - LONGEST_MATCH :]))
