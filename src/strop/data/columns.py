"""Well-known column names, and helpers to look up and parse the values of a row."""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from strop.core.task import normalize_name

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation", "contents")
PROMPT_COLUMNS = ("question", "problem", "prompt", *CONVERSATION_COLUMNS, "instruction", "input", "query")
ANSWER_COLUMNS = (
    *("answer", "gold", "ground_truth", "reward_model.ground_truth", "verification_info.ground_truth"),
    *("answers", "final_answer", "correct_answer", "expected_answer", "answerkey", "answer_key"),
)
USUAL_COLUMNS = (*PROMPT_COLUMNS, *ANSWER_COLUMNS, "response", "completion")

# The choices of a multiple-choice row are in one column, or in a series such as option_a, option_b.
CHOICE_LISTS = ("choices", "options", "answer_choices", "answer_options", "endings")
CHOICE_SERIES = [
    *(
        [f"{word}{gap}{mark}" for mark in marks]
        for word, gap, marks in product(("option", "choice"), ("_", ""), ("abcdefghij", "0123456789", "123456789"))
    ),
    ["opa", "opb", "opc", "opd"],
    list("abcdefghij"),
]
CHOICE_COLUMNS = frozenset((*CHOICE_LISTS, *(series[0] for series in CHOICE_SERIES)))

# A row's images are in one column, or in a series such as image_1, image_2. The values of IMAGE_COLUMNS are the order.
_NUMBERED_IMAGES = [f"{word}{number}" for number in range(100) for word in ("image_", "image", "img_", "img")]
IMAGE_SERIES = frozenset(_NUMBERED_IMAGES)
FILE_NAME_COLUMNS = ("file_name", "file_names")  # only in the metadata file of an image folder
_IMAGE_NAMES = (
    *("images", "image", "decoded_image", "imgs", "img", "picture", "image_bytes", "image_base64"),
    *("image_paths", "image_path", "img_path", "image_files", "image_file", "image_url"),
)
IMAGE_COLUMNS = {name: rank for rank, name in enumerate((*_IMAGE_NAMES, *FILE_NAME_COLUMNS, *_NUMBERED_IMAGES))}

MISSING: Any = object()
NumberedRows = Iterator[tuple[int, dict[str, Any]]]  # (row number from 1, values by column)


class VerbatimFloat(float):
    """A JSON number whose `str` is its text in the file, so that an answer of 2.50 or 1e3 keeps its spelling."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = str(text)

    def __str__(self) -> str:
        return self.text


JSON = json.JSONDecoder(parse_float=VerbatimFloat, strict=False)
# Matches a string or a closing brace, and any space before the next item, where a comma must be inserted: NumPy
# prints ['1' '2'] without commas, which Python would read as one string.
_LITERAL = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|\})(\s++(?=['"{]))?""")


@functools.lru_cache(maxsize=256)
def normalize_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """Normalize each name, unless two names would then collide."""
    plain = [normalize_name(name) for name in names]
    return tuple(new if plain.count(new) == 1 else old for old, new in zip(names, plain, strict=True))


def lookup(values: Mapping[str, Any], name: str) -> Any:
    """The value of a column, or `MISSING`. A name like `a.b` reaches into an object, or into JSON text."""
    if name in values:
        return values[name]
    if (plain := normalize_name(name)) in values:
        return values[plain]
    if "." not in name:
        return MISSING
    outer, _, inner = name.partition(".")
    nested = lookup(values, outer)
    if isinstance(nested, str):
        nested = decoded(nested)
    return lookup(nested, inner) if isinstance(nested, dict) else MISSING


def decoded(text: str) -> Any:
    """Parse JSON, or a Python literal as pandas writes it. Any other text is returned unchanged."""
    with contextlib.suppress(ValueError, RecursionError):
        return JSON.decode(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(_LITERAL.sub(lambda item: item[1] + ("," if item[2] else ""), text))
    return text


def listed(value: Any) -> Any:
    """Parse a list or an object that was saved as text. Any other value is returned unchanged."""
    return decoded(value.strip()) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value


def has_value(value: Any) -> bool:
    """Whether a cell is not empty. pandas writes a missing value as NaN."""
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {}) and value == value
