"""Whether a reply has the form that was asked for. Each check takes time linear in the reply."""

import re

from strop.rewards.grader.extraction import BOX, NoAnswer, boxes

_THOUGHT_TO_ANSWER = re.compile(r"</think>\s*+<answer>")
_LANDMARK = re.compile(rf"</?think>|</?answer>|{BOX.pattern}")
_STEP = re.compile(r"Step \d++:|^\d++\.|\n[-*]|First,|Second,|Next,|Finally,")


def tagged_answer(reply: str) -> str | None:
    """What `<answer>` holds, if the reply is `<think>…</think>`, white space, and `<answer>…</answer>`."""
    reply = reply.rstrip()
    if reply.startswith("<think>") and reply.endswith("</answer>") and (middle := _THOUGHT_TO_ANSWER.search(reply)):
        return reply[middle.end() :].removesuffix("</answer>")
    return None


def is_tagged_box(reply: str) -> bool:
    """A thought, followed by an `<answer>` that holds a box."""
    return _has_box(tagged_answer(reply) or "")


def is_thought_then_box(reply: str) -> bool:
    return reply.startswith("<think>") and "</think>" in reply and _has_box(reply.rpartition("</think>")[2])


def is_strict(reply: str) -> bool:
    """One each of `<think>`, `</think>`, `<answer>`, a box and `</answer>`, in order, and nothing around them."""
    landmarks = ["box" if mark.startswith("\\") else mark for mark in _LANDMARK.findall(reply)]
    in_order = landmarks == ["<think>", "</think>", "<answer>", "box", "</answer>"]
    return in_order and reply.startswith("<think>") and reply.rstrip().endswith("</answer>") and _has_box(reply)


def count_steps(reply: str) -> int:
    return len(_STEP.findall(reply))


def _has_box(text: str) -> bool:
    try:
        found = boxes(text)
    except NoAnswer:
        return False
    return bool(found and found[-1].text.strip())
