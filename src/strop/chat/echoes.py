"""Recognising the model's own replies in a history that a client sends back."""

import copy
import json
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from strop.chat.calls import arguments_of
from strop.chat.reply import split_thought
from strop.chat.template import separate_thought
from strop.chat.turn import History, Turn
from strop.core.errors import UsageError
from strop.core.message import Message, as_messages


class Echoes:
    """An assistant's message echoes a turn if it says the same after the same history.

    Clients strip the content, make it null, split off or drop the thought, serialise arguments again, give
    calls new ids and add keys. None of that makes it another message.
    """

    def __init__(self) -> None:
        self._turns: defaultdict[tuple[Hashable, ...], list[Turn]] = defaultdict(list)
        self._unfiled: list[Turn] = []  # filing a turn reads its whole history, and most chats never need that

    def remember(self, turn: Turn) -> None:
        self._unfiled.append(turn)

    def restore(self, history: Sequence[Mapping[str, Any]]) -> History:
        """A copy of the history with each echo put back as it was sampled."""
        if self._unfiled and (continued := _continued(self._unfiled[-1], history)):
            return continued
        messages = _copied(history)
        for turn in self._unfiled:
            self._turns[tuple(map(_gist, [*turn.context.whole.messages, turn.reply.message]))].append(turn)
        self._unfiled.clear()
        turns = self._recognised(messages)
        restored = []
        call_ids: dict[str, str] = {}
        for place, message in enumerate(messages):
            if message.role == "assistant":
                original = turns[place].reply.message if place in turns else message
                call_ids = dict(zip(_call_ids(message), _call_ids(original), strict=True))
                message = original
            elif (call_id := str(message.get("tool_call_id"))) in call_ids and "tool_call_id" in message:
                message = Message(message, tool_call_id=call_ids[call_id])
            restored.append(message)
        latest = turns[max(turns)] if turns else None
        return History(restored, turns, latest if latest and latest.leads_to(restored, turns) else None)

    def _recognised(self, messages: Sequence[Message]) -> dict[int, Turn]:
        gists = tuple(map(_gist, messages))
        turns: dict[int, Turn] = {}
        earlier: Mapping[int, Turn] = {}
        # Backwards, because a later turn knows which of two replies that read alike it followed.
        for place in sorted({len(key) - 1 for key in self._turns if len(key) <= len(gists)}, reverse=True):
            message = messages[place]
            thought = (split_thought(message.content)[0] or separate_thought(message)).strip()
            alike = [turn for turn in self._turns.get(gists[: place + 1], ()) if thought in ("", _thought(turn))]
            exact = [turn for turn in alike if _call_ids(turn.reply.message) == _call_ids(message)]
            if alike:
                turns[place] = earlier[place] if earlier.get(place) in alike else (exact or alike)[-1]
                earlier = turns[place].context.whole.turns
        return turns


def _continued(turn: Turn, history: Sequence[Mapping[str, Any]]) -> History | None:
    """What `restore` gives for a history that is exactly this turn's, with others' messages after it."""
    known = [*turn.context.whole.messages, turn.reply.message]
    if not isinstance(history, list) or history[: len(known)] != known:
        return None
    added = _copied(history[len(known) :])
    if any(message.role == "assistant" for message in added):
        return None
    return History(known + added, {**turn.context.whole.turns, len(known) - 1: turn}, turn if added else None)


def _copied(history: Sequence[Mapping[str, Any]]) -> list[Message]:
    return [
        message if all(isinstance(value, str) for value in message.values()) else copy.deepcopy(message)
        for message in as_messages(history)
    ]


def _gist(message: Message) -> Hashable:
    try:
        if message.role != "assistant":
            return message.role, message.content
        return split_thought(message.content)[1].strip(), tuple(_call_gist(call) for call in message.tool_calls)
    except (AttributeError, KeyError, TypeError):
        raise UsageError(f"This message is not in OpenAI's layout: {message!r:.200}.") from None


def _call_gist(call: Mapping[str, Any]) -> Hashable:
    name, arguments = call["function"].get("name") or "", call["function"].get("arguments") or {}
    try:
        return str(name), json.dumps(arguments_of(arguments), sort_keys=True)
    except ValueError:
        return str(name), str(arguments).strip()


def _thought(turn: Turn) -> str:
    return (split_thought(turn.reply.text)[0] or "").strip()


def _call_ids(message: Message) -> list[str]:
    return [str(call.get("id")) for call in message.tool_calls]
