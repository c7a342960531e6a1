"""Tokenize data set rows and saved traces into SFT examples."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from strop.chat.reply import split_reasoning
from strop.chat.template import Template
from strop.chat.transcript import Transcriber, Transcript
from strop.core.errors import InvalidImage, PromptTooLong, UsageError
from strop.core.garbage import gc_paused
from strop.core.images import Image, digest_of, load_image, source_of
from strop.core.message import Message, image_parts, with_data_urls
from strop.core.paths import user_path
from strop.core.records import DamagedTrace, checked_trace
from strop.core.task import normalize_name
from strop.core.trace import Trace, path_to
from strop.data.conversations import Conversation, conversation_rows, conversations_of, is_marked_bad
from strop.data.filters import row_filter
from strop.data.images import decoding_ahead, image_keys, parts_of
from strop.data.rows import Row, has_split
from strop.data.settings import DataSettings
from strop.data.tasks import InvalidRow, tasks_from
from strop.storage.files import read_lines
from strop.storage.images import IMAGES, image_names, with_images

log = logging.getLogger("strop")

ROWS_PER_REPORT = 20_000
MAX_TOKEN_CHARACTERS = 100  # text that must exceed the token limit is rejected without tokenizing it
SUSPICIOUS_TEXT: dict[str, Callable[[str], object]] = {
    "no-break spaces": re.compile("\N{NO-BREAK SPACE}").search,
    "curly quotes or long dashes": re.compile("[‘’“”–—]").search,
    "white space around a message": lambda text: text != text.strip(),
    "a TRUE or FALSE that a spreadsheet may have put in capitals": {"TRUE", "FALSE"}.__contains__,
}


@dataclass(frozen=True, slots=True)
class Example:
    """`sides` holds one list of token sequences for SFT, or two (chosen and rejected) for a preference pair.

    Examples with the same `prompt` and `system_prompt` are never split between training and validation. To save
    memory, the spans in `sides` lack their images' data. `sources` says where that is, by digest.
    """

    sides: tuple[list[Transcript], ...]
    prompt: str
    where: str
    system_prompt: str = ""
    sources: Mapping[str, Any] | None = None

    def with_image_data(self) -> tuple[list[Transcript], ...]:
        """`sides`, with the images read again."""
        if not self.sources:
            return self.sides
        try:
            images = {digest: load_image(source) for digest, source in self.sources.items()}
        except InvalidImage as error:
            raise InvalidImage(f"{self.where}: {error}") from None
        if any(image.digest != digest for digest, image in images.items()):
            raise InvalidImage(f"{self.where}: an image has changed since the run read it. Restore it, and resume.")
        return _replace_images(self.sides, lambda image: images[image.digest])


def _replace_images(sides: Iterable[list[Transcript]], new: Callable[[Image], Image]) -> tuple[list[Transcript], ...]:
    return tuple(
        [each._replace(images=[replace(span, image=new(span.image)) for span in each.images]) for each in side]
        for side in sides
    )


def _sources(messages: Iterable[Message]) -> dict[str, Any]:
    return {digest_of(source): source for source in map(source_of, image_parts(messages))}


def _with_sources(example: Example, sources: Mapping[str, Any]) -> Example:
    """Keep each image in the form that `sources` has, such as a path, and not as a data URL."""
    if not sources:
        return example
    return replace(example, sides=_replace_images(example.sides, partial(replace, url="")), sources=sources)


class ExampleReader:
    """`paired` says whether the examples are preference pairs. The first row decides, and the rest must agree."""

    def __init__(self, transcriber: Transcriber, max_tokens: int, skip_invalid: bool) -> None:
        self.paired: bool | None = None
        self.transcriber = transcriber
        self._max_tokens = max_tokens
        self._limit = f"The limit is {max_tokens:,}, set by data.max_tokens or the model's context."
        self._skip_invalid = skip_invalid
        self._traces: Counter[str] = Counter()
        self._suspicious: dict[str, str] = {}
        self._filtered: set[str] = set()  # kept for the validation rows, which are read without filters

    def read(self, rows: Iterable[Row], filters: Mapping[str, Any]) -> list[Example]:
        wanted = row_filter(filters)
        self._filtered.update(map(normalize_name, filters))
        self._traces, self._suspicious, numbers = Counter(), {}, itertools.count(1)

        def make(row: Row) -> Example | None:
            if next(numbers) % ROWS_PER_REPORT == 0:
                log.info("Reading %s.", row.where)
            if is_trace(row) and row.values.get("error"):
                self._traces["failed, and are left out"] += 1
                return None
            return self._example(row) if wanted(row) and not is_marked_bad(row, self._filtered) else None

        with gc_paused():
            examples = tasks_from(decoding_ahead(rows, wanted), make, self._skip_invalid)
        if self._traces:
            log.info("Of the traces, %s.", "; ".join(f"{count:,} {outcome}" for outcome, count in self._traces.items()))
            if not filters:
                log.info("Traces are used whatever their reward. To keep only the good ones: data.filters.reward.min=1")
        if self._suspicious:
            found = "; ".join(f"{name} (first in {where})" for name, where in self._suspicious.items())
            log.info("Text is trained on exactly as written, and this data has %s.", found)
        return examples

    def _example(self, row: Row) -> Example:
        try:
            example = self._from_trace(row) if is_trace(row) else self._from_conversations(row)
        except (UsageError, PromptTooLong) as error:  # the chat template or the processor rejected this row
            raise InvalidRow(f"{str(error)[0].lower()}{str(error)[1:].removesuffix('.')}.") from None
        except RecursionError:
            raise InvalidRow("the row is nested too deeply.") from None
        paired = len(example.sides) == 2
        if self.paired is not None and paired != self.paired:
            raise InvalidRow(f'it has {"" if paired else "no "}"chosen" and "rejected", unlike the rows before it.')
        self.paired = paired
        return example

    def _from_conversations(self, row: Row) -> Example:
        conversations = conversations_of(row, self._filtered)
        sides = tuple(self._within_limit(self._sequences(conversation, row.where)) for conversation in conversations)
        messages = conversations[0].messages
        asked, system = ([message for message in messages if message.role == role] for role in ("user", "system"))
        questions, system_prompt = (
            " ".join([*(message.content for message in each), *image_keys(each)]) for each in (asked, system)
        )
        example = Example(sides, questions, row.where, system_prompt)
        return _with_sources(example, _sources(message for each in conversations for message in each.messages))

    def _sequences(self, conversation: Conversation, where: str) -> Iterable[Transcript]:
        texts = [message.content for message in conversation.messages[: conversation.trained[-1] + 1]]
        if (length := sum(map(len, texts))) > MAX_TOKEN_CHARACTERS * self._max_tokens:
            raise InvalidRow(f"the conversation has {length:,} characters, which is too many tokens. {self._limit}")
        for name, found in SUSPICIOUS_TEXT.items():
            if name not in self._suspicious and any(map(found, texts)):
                self._suspicious[name] = where
        messages = list(map(with_data_urls, conversation.messages))
        return self.transcriber.sequences(messages, conversation.trained, conversation.tools, conversation.variables)

    def _from_trace(self, row: Row) -> Example:
        trace = _trace_in(row)
        same = _recorded_sequences(trace, self.transcriber.template) if self._tokenizer_check.knows(trace) else []
        sequences = self._within_limit(same or _retokenized_sequences(trace, self.transcriber))
        self._traces["keep their token ids" if same else "are in another model's tokens, and are encoded again"] += 1
        digests = {span.image.digest for each in sequences for span in each.images}
        files = (_run_of(row) / IMAGES / name for digest in digests for name in image_names(digest))
        stored = {file.stem: file for file in files if file.exists()}
        sources = _sources(node.message for node in trace.nodes) | stored if digests else {}
        return _with_sources(Example((sequences,), str(row.values["task_id"]), row.where), sources)

    def _within_limit(self, sequences: Iterable[Transcript]) -> list[Transcript]:
        kept = []
        for sequence in sequences:
            if (length := len(sequence.token_ids)) > self._max_tokens:
                raise InvalidRow(f"the conversation has too many tokens: {length:,}. {self._limit}")
            kept.append(sequence)
        return kept

    @cached_property
    def _tokenizer_check(self) -> "TokenizerCheck":
        return TokenizerCheck(self.transcriber.template)


def trace_rows(path: str) -> Iterator[Row] | None:
    """The traces in a run directory, or None for any other path. A training run's evaluation traces are skipped."""
    given = user_path(path)
    folder = given if given.name == "traces" else given / "traces"
    if not (folder.parent / "run.json").is_file():
        return None
    trains = (folder.parent / "metrics.jsonl").is_file()
    files = [file for file in sorted(folder.glob("train-*.jsonl" if trains else "*.jsonl")) if file.stat().st_size]
    if not files:
        raise UsageError(f"The run in {path} has no traces to train on.")
    return (
        Row(record, f"{file.name}, row {at}", path=file.absolute())
        for file in files
        for at, record in enumerate(read_lines(file), 1)
    )


def is_trace(row: Row) -> bool:
    return "nodes" in row.values and "task_id" in row.values


def _run_of(row: Row) -> Path:
    """The run that a trace is from. A copy of a trace file may have `images/` beside it."""
    folder = row.path.parent if row.path else Path()
    return folder.parent if folder.name == "traces" else folder


def _trace_in(row: Row) -> Trace:
    try:
        has_images = row.values.get("format") not in (1, 2)
        trace = checked_trace(with_images(row.values, _run_of(row)) if has_images else row.values)
    except DamagedTrace as problem:
        raise InvalidRow(str(problem)) from None
    if not _replies(trace):
        raise InvalidRow("the trace has no assistant turn, so there is nothing to learn from it.")
    return trace


def _recorded_sequences(trace: Trace, template: Template) -> list[Transcript]:
    """The trace's own token ids, or nothing if this model's processor writes other placeholders for its images."""
    sequences = []
    for branch in (branch for branch in trace.branches if branch.trained_mask.any()):
        end = max(index for index, node in enumerate(branch.nodes, 1) if len(node.token_ids))
        given = np.where(branch.sampled_mask, -1, branch.token_ids)  # a sampled placeholder stands for no image
        try:
            images = template.image_spans([node.message for node in branch.nodes[:end]], given.tolist())
        except UsageError:
            return []
        sequences.append(Transcript(branch.token_ids, np.flatnonzero(branch.trained_mask), images))
    return sequences


def _retokenized_sequences(trace: Trace, transcriber: Transcriber) -> list[Transcript]:
    """Tokenize the trace's messages for this model. A truncated reply gets no end-of-turn token."""
    sequences: list[Transcript] = []
    remaining = _replies(trace)
    while remaining:  # newest reply first, so that each sequence covers as many replies as possible
        path = path_to(trace, remaining[-1])
        replies = [position for position, index in enumerate(path) if index in remaining]
        *earlier, last = transcriber.sequences([trace.nodes[index].message for index in path], replies)
        if trace.truncated and not sequences and len(last.trained) > 1:
            last = Transcript(last.token_ids[:-1], last.trained[:-1], last.images)
        sequences += [*earlier, last]
        remaining = [index for index in remaining if index not in path]
    return sequences


class TokenizerCheck:
    """Checks whether a trace was sampled with this model's tokenizer and chat template, so its ids can be reused."""

    def __init__(self, template: Template) -> None:
        self._codec, self._size = template.codec, len(template.tokenizer)
        one, other = (template.prompt_ids([Message(role="user", content=text)])[::-1] for text in "ab")
        shared = next(at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
        self._generation_prompt = one[:shared][::-1]  # the common suffix of the two prompts

    def knows(self, trace: Trace) -> bool:
        """The ids must decode to the first question and answer, with this template's generation prompt in between."""
        token_ids = np.concatenate([node.token_ids for node in trace.nodes])
        if not trace.sampled_tokens or token_ids.min() < 0 or token_ids.max() >= self._size:
            return False
        *given, reply = (trace.nodes[index] for index in path_to(trace, _replies(trace)[0]))
        prompt = [index for node in given for index in node.token_ids.tolist()]
        answer = "" if reply.message.tool_calls else split_reasoning(reply.message.content)[1]
        return (
            bool(prompt)
            and self._codec.spelling(self._generation_prompt) in self._codec.spelling(prompt)  # a prefill may follow it
            and all(part.get("text", "").strip() in self._text(prompt) for part in parts_of(given[-1].message))
            and answer.strip() in self._text(prompt + reply.token_ids.tolist())
        )

    def _text(self, token_ids: list[int]) -> str:
        return self._codec.visible(self._codec.decode(token_ids))


def _replies(trace: Trace) -> list[int]:
    """The indices of the sampled nodes. Without token counts (some endpoints), all assistant turns after the prompt."""
    if trace.sampled_tokens:
        return [index for index, node in enumerate(trace.nodes) if node.sampled_mask.any()]
    later = enumerate(trace.nodes[len(trace.task.messages) :], len(trace.task.messages))
    return [index for index, node in later if node.message.get("role") == "assistant"]


def open_rows(settings: DataSettings) -> tuple[Iterator[Row], Iterator[Row] | None]:
    """Open the training rows and any validation rows. The first row of each is read now, so a bad file fails early."""
    if not settings.path:
        raise UsageError("`strop sft` needs data to train on, as in: strop sft data.path=conversations.jsonl")
    eval_path = settings.eval_path or (settings.path if settings.eval_split else None)
    if settings.eval_split and not has_split(str(eval_path), settings.eval_split):
        raise UsageError(f"data.eval_split needs a data set, and {eval_path} is one file. Set data.eval_path instead.")

    def opened(path: str, split: str | None) -> Iterator[Row]:
        rows = trace_rows(path) or conversation_rows(path, settings.config, split)
        if (first := next(rows, None)) is None:
            raise UsageError(f"{path} has no rows.")
        return chain([first], rows)

    return opened(settings.path, settings.split), opened(eval_path, settings.eval_split) if eval_path else None
