"""How alike a reply and its answer are, in bounded time."""

from collections.abc import Sequence
from difflib import SequenceMatcher

from strop.data.tasks import InvalidRow

# difflib takes cubic time at worst, so it never sees more characters, or lines, than this.
MOST_ITEMS = 1000


def ratio(reply: Sequence[str], answer: Sequence[str]) -> float:
    """difflib's ratio. What a reply has beyond `MOST_ITEMS` counts as wrong."""
    blocks = SequenceMatcher(None, reply[:MOST_ITEMS], answer).get_matching_blocks()
    return 2 * sum(block.size for block in blocks) / (len(reply) + len(answer))


def longest_run(reply: Sequence[str], answer: Sequence[str]) -> int:
    """The length of the longest stretch that both have, within a reply's first `MOST_ITEMS`."""
    return SequenceMatcher(None, reply[:MOST_ITEMS], answer, autojunk=False).find_longest_match().size


def check_length(answer: Sequence[str], unit: str) -> None:
    if len(answer) > MOST_ITEMS:
        raise InvalidRow(f"the answer has {len(answer):,} {unit}, and at most {MOST_ITEMS:,} are compared.")
