"""The sets of tokens that a grammar allowed, in the compact form in which they go from the sampler to the trainer.

Inside a JSON string nearly the whole vocabulary is allowed, so a list of ids would be far too long.
"""

import base64
import zlib
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Mask = str
"""A bit for each token of the vocabulary, little-endian, compressed with zlib, in base64."""
UNCONSTRAINED: Mask = ""

Masks = list[Mask | int]
"""An entry for each sampled token: its mask, or the index of an earlier entry with the same mask."""


@lru_cache(maxsize=1024)
def mask_of(bits: bytes) -> Mask:
    return base64.b64encode(zlib.compress(bits)).decode()


def banned_by(mask: Mask, vocabulary_size: int) -> NDArray[np.bool_]:
    if mask == UNCONSTRAINED:
        return np.zeros(vocabulary_size, dtype=np.bool_)
    bits = np.frombuffer(zlib.decompress(base64.b64decode(mask)), dtype=np.uint8)
    return np.unpackbits(bits, count=vocabulary_size, bitorder="little") == 0


def entry_for(mask: Mask, index: int, first_index: dict[Mask, int]) -> Mask | int:
    """The entry at `index` of some `Masks`. `first_index` collects where each of their masks first appears."""
    first = first_index.setdefault(mask, index)
    return mask if first == index else first


def deduplicated(masks: Iterable[Mask]) -> Masks:
    first_index: dict[Mask, int] = {}
    return [entry_for(mask, index, first_index) for index, mask in enumerate(masks)]


def expanded(entries: Masks) -> list[Mask]:
    return [entry if isinstance(entry, str) else str(entries[entry]) for entry in entries]
