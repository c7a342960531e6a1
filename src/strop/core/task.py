"""One problem to solve."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from strop.core.message import Message, Prompt, as_messages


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
        if not isinstance(self.prompt, str):
            as_messages(self.prompt)  # a malformed prompt is reported where it is made

    @property
    def messages(self) -> list[Message]:
        return as_messages(self.prompt)

    @property
    def id(self) -> str:
        """A digest of the content, so it is the same in every run and for any order of the tasks."""
        content = json.dumps([self.prompt, self.answer, self.info], default=jsonable)
        return hashlib.blake2b(content.encode(), digest_size=8).hexdigest()


def label_of(task: Task) -> str:
    """How a message names this task."""
    return task.source or f"task {task.id}"


def jsonable(value: Any) -> Any:
    """For `json.dumps(default=...)`: a form of any other value that is the same in every process."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    text = str(value)
    return type(value).__name__ if " at 0x" in text else text
