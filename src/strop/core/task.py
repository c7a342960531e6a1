"""One problem to solve."""

import copy
import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from strop.core.errors import InvalidImage
from strop.core.images import digest_of, is_pil
from strop.core.message import Message, Prompt, as_messages, image_parts, with_data_urls, with_digests

MAX_DEPTH = 50  # of a stored value


@dataclass(frozen=True, slots=True)
class Task:
    """A prompt, with whatever the rewards need to judge a reply to it.

    `source` says where the task came from, such as "train.csv, row 12". It appears in messages only.
    """

    prompt: Prompt
    answer: Any = None
    info: dict[str, Any] = field(default_factory=dict)
    source: str = field(default="", compare=False, kw_only=True)

    def __post_init__(self) -> None:
        try:
            stored_prompt(self)  # a malformed prompt or a broken image is reported where the task is made
        except InvalidImage as error:
            raise InvalidImage(f"{self.source}: {error}" if self.source else str(error)) from None

    @property
    def messages(self) -> list[Message]:
        """The prompt in OpenAI's layout, so with any image as a data URL."""
        return list(map(with_data_urls, as_messages(self.prompt)))

    @property
    def id(self) -> str:
        """A digest of the content, so it is the same in every run and for any order of the tasks."""
        content = to_json([stored_prompt(self), self.answer, self.info])
        return hashlib.blake2b(content.encode(), digest_size=8).hexdigest()


def stored_prompt(task: Task) -> Prompt:
    """The prompt with a digest in place of each image."""
    return task.prompt if isinstance(task.prompt, str) else list(map(with_digests, as_messages(task.prompt)))


def has_images(task: Task) -> bool:
    return not isinstance(task.prompt, str) and bool(image_parts(task.prompt))


def label_of(task: Task) -> str:
    """The task's name in error messages."""
    return task.source or f"task {task.id}"


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Convert a column name to snake case: " Solve Rate" becomes `solve_rate`."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def private_copy(task: Task) -> Task:
    """A copy that one rollout can change without affecting the other rollouts of the task."""
    copied = copy.copy(task)
    memo: dict[int, Any] = {}
    for name in ("prompt", "answer", "info"):
        object.__setattr__(copied, name, _copied(getattr(task, name), memo))
    return copied


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """A deep copy that shares what is callable, such as a model, and what cannot be copied, such as a connection."""
    if isinstance(value, str | int | float | None) or callable(value):
        return value
    if id(value) in memo:
        return memo[id(value)]
    if type(value) in (dict, list):
        copied = memo[id(value)] = value.copy()
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            copied[key] = _copied(item, memo)
        return copied
    try:
        return copy.deepcopy(value)
    except Exception:
        return value


def to_json(value: Any, *, ensure_ascii: bool = True, default: Callable[[Any], Any] | None = None) -> str:
    """JSON text for any value from a user's code. Keys, values and cycles that JSON cannot hold become text."""
    default = default or jsonable
    try:
        return json.dumps(value, default=default, ensure_ascii=ensure_ascii)
    except Exception:
        return json.dumps(_plain(value, (), default), ensure_ascii=ensure_ascii)


def _plain(value: Any, ancestors: tuple[int, ...], default: Callable[[Any], Any]) -> Any:
    if id(value) in ancestors or len(ancestors) > MAX_DEPTH:
        return "..."
    inner = (*ancestors, id(value))
    try:
        if isinstance(value, dict):
            return {str(_plain(key, inner, default)): _plain(item, inner, default) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [_plain(item, inner, default) for item in value]
        if isinstance(value, str | int | float | None):
            return json.loads(json.dumps(value))  # which fails for an integer of thousands of digits
        return _plain(default(value), inner, default)
    except Exception:
        return type(value).__name__


def jsonable(value: Any) -> Any:
    """The `default` for `json.dumps`. Its result is the same in every process, so it has no memory address."""
    if is_pil(value):
        return {"type": "image", "digest": digest_of(value)}
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    text = str(value)
    return type(value).__name__ if " at 0x" in text else text
