"""Tokenize a conversation for SFT: each reply as the model would sample it, after the prompt that it would get.

This only renders the template, so the template needs no `{% generation %}` tags.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strop.chat.codec import JOIN_CHARACTERS
from strop.chat.formats import ToolSchemas, arguments_of
from strop.chat.prefill import render_turn, split_rendered
from strop.chat.template import PLACEHOLDER, Template, Variables
from strop.core.errors import UsageError
from strop.core.images import ImageSpan
from strop.core.message import Message

_QUESTION, _ANSWER = Message(role="user", content="?"), Message(role="assistant", content=PLACEHOLDER)
_MIN_RUN = 4  # for fewer turns, full renders are just as fast


class Transcript(NamedTuple):
    """One training sequence, the positions in it that are trained on, and where its images are."""

    token_ids: NDArray[np.int32]
    trained: NDArray[np.intp]
    images: Sequence[ImageSpan] = ()


class Transcriber:
    """Tokenizes conversations. `stop_ids` are the tokens that end sampling.

    A base model's stop tokens may lack its template's end-of-turn token. `added_stop_id` is then that token.
    """

    def __init__(self, template: Template, stop_ids: Collection[int]) -> None:
        self.template = template
        self._codec = codec = template.codec
        stops = {codec.controls[index] for index in stop_ids if index in codec.controls}
        ending = template.render([_QUESTION, _ANSWER], generation_prompt=False).partition(PLACEHOLDER)[2]
        written = [(ending.index(text), index) for index, text in codec.controls.items() if text in ending]
        self.added_stop_id = None if not written or any(stop in ending for stop in stops) else min(written)[1]
        if self.added_stop_id is not None:
            stops.add(codec.controls[self.added_stop_id])
        if not stops:
            raise UsageError("This model has no end-of-text token, so it could not learn where a reply ends.")
        self._eos = eos if (eos := template.tokenizer.eos_token) in stops else min(stops)
        self._stop = re.compile("|".join(map(re.escape, sorted(stops))))
        self._closing = cache(self._closing_before)

    def sequences(
        self,
        messages: Sequence[Message],
        replies: Sequence[int],
        tools: ToolSchemas = (),
        variables: Variables | None = None,
    ) -> Iterator[Transcript]:
        """Tokenize the conversation, training on the messages whose indices are in `replies`.

        A new sequence starts wherever the template rewrites the history, as when it drops earlier reasoning. Images
        must be data URLs.
        """
        codec, tail, token_ids, end = self._codec, "", list[int](), 0
        trained: list[int] = []
        messages, prefill = self._split_rendered(messages)
        turns = self._turns(messages, replies, tools, variables or {})

        def transcript() -> Transcript:
            images = self.template.image_spans(messages[:end], token_ids)
            return Transcript(np.array(token_ids, np.int32), np.array(trained, np.intp), images)

        for index, (continues, added, reply) in zip(replies, turns, strict=True):
            if index == 1 and reply.startswith(prefill):
                added, reply = added + prefill, reply.removeprefix(prefill)
            if continues:
                token_ids += codec.encode_continuing(tail, token_ids[-1], added)
            else:
                if trained:
                    yield transcript()
                tail, token_ids, trained = "", codec.encode(added), []
            reply_ids = codec.encode_continuing(tail + added, token_ids[-1], reply)
            trained += range(len(token_ids), len(token_ids) + len(reply_ids))
            token_ids += reply_ids
            tail, end = (tail + added + reply)[-JOIN_CHARACTERS:], index
        yield transcript()

    def _split_rendered(self, messages: Sequence[Message]) -> tuple[Sequence[Message], str]:
        """If the first message is already rendered, mark it, and move its prefill to the reply. Returns the prefill."""
        if (
            len(messages) < 2
            or messages[1].role != "assistant"
            or not (found := split_rendered(self.template, messages[0]))
        ):
            return messages, ""
        prompt, prefill = found
        # In such data the reply often ends with its end-of-turn token, which the template would add again.
        content = re.sub(rf"(?:{self._stop.pattern})\s*\Z", "", messages[1].content)
        return [prompt, Message(messages[1], content=prefill + content), *messages[2:]], prefill

    def _turns(
        self, messages: Sequence[Message], replies: Sequence[int], tools: ToolSchemas, variables: Variables
    ) -> Iterator[tuple[bool, str, str]]:
        """For each reply, yield whether its prompt extends the text so far, the text that it adds, and the reply.

        Rendering the whole history for every reply would take quadratic time. So a run of turns is rendered without
        the middle of the history, and is kept if a full render gives the same text at the end of the run.
        """
        text, done, incremental = "", 0, True
        while done < len(replies):
            prompt, reply = self._turn(messages[: replies[done]], messages[replies[done]], tools, variables)
            continues = bool(text) and prompt.startswith(text)
            yield continues, prompt[len(text) :] if continues else prompt, reply
            text, done = prompt + reply, done + 1
            if not incremental or len(replies) - done < _MIN_RUN:
                continue
            if run := list(self._incremental_turns(messages, replies[done - 1 :], reply, tools, variables)):
                last = replies[done + len(run) - 1]
                prompt, reply = self._turn(messages[:last], messages[last], tools, variables)
                if incremental := reply == run[-1][1] and prompt + reply == text + "".join(map("".join, run)):
                    yield from ((True, *turn) for turn in run)
                    text, done = prompt + reply, done + len(run)

    def _incremental_turns(
        self, messages: Sequence[Message], replies: Sequence[int], reply: str, tools: ToolSchemas, variables: Variables
    ) -> Iterator[tuple[str, str]]:
        """Yield the text that each later prompt adds, and its reply, until the template rewrites something.

        The template is given only the first prompt, and the messages since the previous `reply`.
        """
        start = messages[: next(index for index, message in enumerate(messages) if message.role == "assistant")]
        with suppress(UsageError):  # the template may reject a history with turns left out
            first_prompt = self.template.render(start, tools, variables)
            for previous, index in pairwise(replies):
                before = first_prompt + reply
                prompt, reply = self._turn([*start, *messages[previous:index]], messages[index], tools, variables)
                if not prompt.startswith(before):
                    return
                yield prompt[len(before) :], reply

    def _turn(
        self, history: Sequence[Message], message: Message, tools: ToolSchemas, variables: Variables
    ) -> tuple[str, str]:
        """The prompt and the reply, as marked text. The reply ends with the token that stops the sampler."""
        _check_calls(message)
        prompt, reply, _ = render_turn(self.template, history, message, tools, variables)
        if stop := self._stop.search(reply):
            return prompt, reply[: stop.end()]
        return prompt, reply + self._closing(bool(message.tool_calls))

    def _closing_before(self, result: bool) -> str:
        """The stop token for a template without end-of-turn tokens. GLM stops at the header of the next turn."""
        following = Message(role="tool" if result else "user", content=PLACEHOLDER)
        try:
            between = self.template.render([_QUESTION, _ANSWER, following]).split(PLACEHOLDER)[1]
        except (UsageError, IndexError):
            return self._eos
        return stop[0] if (stop := self._stop.search(between)) else self._eos


def _check_calls(message: Message) -> None:
    """Reject malformed arguments. They would be rendered as empty ones, and the model would learn that."""
    for call in message.tool_calls:
        try:
            arguments_of(call["function"].get("arguments"))
        except ValueError as error:
            raise UsageError(f'The arguments of a call to "{call["function"]["name"]}" are broken: {error}.') from None
