"""`dataset`: prompts from any file or data set, scored by the user's own reward functions."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import PositiveInt

from strop.core.garbage import gc_paused
from strop.core.message import Prompt, as_messages, image_parts, with_digests
from strop.core.task import Task, normalize_name
from strop.data.columns import ANSWER_COLUMNS, MISSING, PROMPT_COLUMNS, has_value, listed, lookup
from strop.data.images import without_image_data
from strop.data.messages import messages_in
from strop.data.prompts import prompt_of
from strop.data.rows import TABLE_SUFFIXES, Row, rows_in_memory
from strop.data.splits import Splits
from strop.data.tasks import InvalidRow, answers_of, clean_text, column_of
from strop.envs.env import Env
from strop.envs.math_prompts import ASKS_FOR_BOX, with_instruction
from strop.envs.sources import TaskSource, shared_options
from strop.rewards.named import RewardTable, extractor_of, named_rewards, own_rewards
from strop.rewards.signatures import IMAGE_ARGUMENTS

PROMPTS = ("prompt", *PROMPT_COLUMNS, "text")
ANSWERS = (*ANSWER_COLUMNS, "solution", "label", "target")
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]\d\d?)?", re.ASCII)  # not a code like 007 or 1e3
_GSM8K_RESULT = re.compile(r"\s#### (-?[\d,.]+)$")
_BOOLEANS = {"true": True, "false": False}


@shared_options
@gc_paused()
def load(
    source: TaskSource,
    rewards: RewardTable,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    instruction: str = "",
    extractor: str = "boxed",
    overlong_buffer_tokens: PositiveInt | None = None,
) -> Env:
    """Your own prompts, from a file or the hub, with your own reward functions.

    Args:
        rewards: The names and weights of the rewards, as in { "my_file.py:fn" = 1.0, correct = 0.5 }.
        prompt_column: The column of prompts, if it is not prompt, question, text or another usual one.
        answer_column: The column of answers, if there is one and it is not answer, label or another usual one.
        instruction: Appended to each prompt.
        extractor: Where built-in rewards such as `correct` find the answer: boxed, answer_tag, hashes, answer_line or
            last_number.
        overlong_buffer_tokens: The reward `overlong` falls to -1 over this many tokens before the length limit.
    """
    own = own_rewards(rewards)
    named = named_rewards(rewards, own, extractor=extractor, overlong_buffer_tokens=overlong_buffer_tokens)
    graded_with = extractor_of(named)
    tasks, eval_tasks = _read(source, prompt_column, answer_column, instruction, needs_answer=bool(graded_with))
    texts = (message.content for task in [*tasks[:100], *eval_tasks[:100]] for message in as_messages(task.prompt))
    if graded_with == "boxed" and not any(map(ASKS_FOR_BOX.search, texts)):
        logging.getLogger("strop").warning(
            r"The built-in rewards look for an answer in \boxed{}, and the prompts do not ask for that. "
            "Set instruction or extractor."
        )
    return Env(tasks, eval_tasks=eval_tasks, rewards=named)


def load_tasks(
    source: Any,
    *,
    config: str | None = None,
    split: str | None = None,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    filters: dict[str, Any] | None = None,
    skip_invalid: bool = False,
    system_prompt: str | None = None,
) -> list[Task]:
    """The tasks in a file, a hub data set, a `datasets.Dataset` or a list of dicts, in their order.

    The options are those of the environment `dataset`. Each task's `info` holds its row, by column name.
    """
    is_path = isinstance(source, str | os.PathLike)
    path, rows = (os.fspath(source), None) if is_path else ("the data set", rows_in_memory(source, split))
    options = TaskSource(path, config, split, None, None, 0, filters, skip_invalid, system_prompt)
    with gc_paused():
        return _read(options, prompt_column, answer_column, "", needs_answer=False, rows=rows)[0]


def row_info(row: Row, prompt_column: str, prompt: Prompt) -> dict[str, Any]:
    """The row's cells under the file's own column names, for reward functions.

    "prompt" holds the prompt as TRL would have it: as text, or as messages if the file has those. The data of images
    is left out, and so are the columns "image" and "images", which rewards get from the task's prompt.
    """
    names = [name.strip() for name in row.names] or list(row.values)
    info = {
        name: listed(value) if key in ("reward_model", "extra_info") else value
        for name, (key, value) in zip(names, row.values.items(), strict=True)
        if key not in ("prompt", "chat_template_kwargs")
    }
    cell = lookup(row.values, prompt_column)
    is_text = isinstance(cell, str) and messages_in(cell, as_written=True) is None
    info["prompt"] = clean_text(cell) if is_text else list(map(with_digests, as_messages(prompt)))
    if isinstance(prompt, str) or not image_parts(prompt):
        return info
    return {
        name: without_image_data(value) for name, value in info.items() if normalize_name(name) not in IMAGE_ARGUMENTS
    }


def convert_numbers(source: TaskSource, tasks: Sequence[Task], answer_column: str | None) -> None:
    """A table has only text, so convert its columns of numbers and of booleans, as `datasets` does. Answers stay."""
    if not source.path.lower().removesuffix(".gz").endswith(TABLE_SUFFIXES):
        return
    kept = {"prompt", "solution", *ANSWER_COLUMNS, normalize_name(answer_column or "")}
    for name in {name for task in tasks for name in task.info if normalize_name(name) not in kept}:
        cells = [task.info for task in tasks if isinstance(task.info.get(name), str)]
        texts = {info[name].strip() for info in cells} - {""}
        convert: Any = str
        if all(map(_NUMBER.fullmatch, texts)):
            convert = int if all(text.lstrip("-").isdecimal() for text in texts) else float
        elif all(text.lower() in _BOOLEANS for text in texts):
            convert = lambda text: _BOOLEANS[text.lower()]  # noqa: E731
        for info in cells:
            info[name] = convert(text) if (text := info[name].strip()) else None


def _read(
    source: TaskSource,
    prompt_column: str | None,
    answer_column: str | None,
    instruction: str,
    *,
    needs_answer: bool,
    rows: Iterable[Row] | None = None,
) -> Splits:
    from_row = partial(_task, prompt_column=prompt_column, answer_column=answer_column, needs_answer=needs_answer)
    columns = [*PROMPTS, *ANSWERS, *filter(None, [prompt_column, answer_column])]
    tasks, eval_tasks = (
        [replace(task, prompt=with_instruction(task.prompt, instruction, source.system_prompt)) for task in side]
        for side in source.read(from_row, columns, given=rows)
    )
    convert_numbers(source, [*tasks, *eval_tasks], answer_column)
    return tasks, eval_tasks


def _task(row: Row, prompt_column: str | None, answer_column: str | None, needs_answer: bool) -> Task:
    column = column_of(row, [prompt_column] if prompt_column else PROMPTS)
    prompt = prompt_of(row, column)
    return Task(prompt, _answer(row, answer_column, needs_answer), row_info(row, column, prompt), source=row.where)


def _answer(row: Row, column: str | None, is_needed: bool) -> Any:
    """A text, or a list of them. If only the user's own rewards read the answer, it may be anything, or missing."""
    if not (is_needed or column) and all(lookup(row.values, name) is MISSING for name in ANSWERS):
        return None
    name = column_of(row, [column] if column else ANSWERS)
    value = lookup(row.values, name)
    if not is_needed and (isinstance(value, list | dict) or not has_value(value)):
        return value if has_value(value) else None
    try:
        answers = answers_of(row, name)
    except InvalidRow:
        if is_needed:
            raise
        return str(value).strip()  # "N/A" may be a label
    answers = [found[1] if (found := _GSM8K_RESULT.search(answer)) else answer for answer in answers]
    return answers[0] if len(answers) == 1 else answers
