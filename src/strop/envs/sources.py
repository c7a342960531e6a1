"""Where built-in environments get their tasks: a user's file, a data set, or a generator and its word lists."""

import inspect
import random
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import wraps
from itertools import chain
from typing import Any, Literal

from pydantic import NonNegativeInt

from strop.core.errors import UsageError
from strop.core.message import as_messages
from strop.core.paths import user_path
from strop.core.task import Task
from strop.data.filters import row_filter
from strop.data.images import decoding_ahead
from strop.data.prompts import SYSTEM_COLUMNS
from strop.data.rows import Row, has_split, is_data_set, read_rows
from strop.data.splits import GeneratedCount, Splits, generate, hold_out, without_overlap
from strop.data.tasks import tasks_from
from strop.envs.env import Env
from strop.sandbox.rootfs import hide

NOUNS = """anchor apple basket bell bicycle blanket bottle bridge bucket candle carpet castle clock cloud coin drum
engine feather fence flag garden glove hammer harbour island jacket kettle kite ladder lamp lemon letter map mirror
needle orchard pencil piano pillow river rocket rope saddle shelf spoon stone ticket tower violin wagon""".split()
ADJECTIVES = """blue bright broken clean cold dusty golden green heavy hidden large little narrow new old plain quiet
red round silver smooth strange tall warm wooden""".split()
VERBS = """bought borrowed built cleaned described drew found hid lost measured mended moved noticed painted
photographed remembered sold wanted""".split()
PEOPLE = """Ada Bruno Carmen Dmitri Esi Farid Greta Hiro Imani Jonas Kavya Lars Mei Nuno Olga Pablo Quinn Rania Sven
Tariq""".split()


def shared_options(loader: Callable[..., Env]) -> Callable[..., Env]:
    """Expand the loader's first parameter, a dataclass, into one environment option per field.

    The dataclass's docstring documents those options, unless the loader's docstring has its own entry for one.
    """
    first, *own = inspect.signature(loader).parameters.values()
    shared = inspect.signature(first.annotation).parameters

    @wraps(loader)
    def load(*arguments: Any, **options: Any) -> Env:
        values = {name: options.pop(name) for name in shared if name in options}
        return loader(first.annotation(*arguments, **values), **options)

    parameters = [*shared.values(), *(parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own)]
    vars(load)["__signature__"] = inspect.Signature(parameters)
    load.__doc__ = f"{loader.__doc__}\n{first.annotation.__doc__}"
    return load


@dataclass(frozen=True)
class GeneratedSource:
    """The options of an environment that generates its tasks unless it is given a `path`.

    Args:
        count: Training tasks to generate.
        eval_count: Evaluation tasks: by default 256 generated ones, or a tenth of a file and at most 500.
        seed: Chooses the generated tasks.
        skip_invalid: Skip invalid rows even if they are over 1% of the file.
    """

    path: str | None = None
    count: GeneratedCount = 2000
    eval_count: NonNegativeInt | None = None
    seed: int = 0
    skip_invalid: bool = False

    def splits(self, generator: Callable[[random.Random], Task], from_row: Callable[[Row], Task | None]) -> Splits:
        if self.path is None:
            return generate(generator, self.count, self.eval_count, self.seed)
        return hold_out(tasks_from(read_rows(self.path), from_row, self.skip_invalid), self.eval_count)


@dataclass(frozen=True)
class TaskSource:
    """The options of an environment that reads a user's file or data set.

    Args:
        path: JSON Lines, JSON, CSV, TSV, Parquet or an Excel workbook, or a data set's hub id or folder.
        config: The data set's configuration, or a list of them.
        split: The data set's split: by default `train`, or its only one. Or a workbook's sheet.
        eval_split: The data set's split to evaluate on.
        eval_path: A separate file or data set to evaluate on.
        eval_count: Prompts to evaluate on, or "all". By default all of eval_path or eval_split. Without those, a
            tenth of path is held out, up to 500.
        filters: Keep only some rows of path, as in { level = [4, 5], solve_rate = { min = 0.1, max = 0.9 } }.
        skip_invalid: Skip invalid rows even if they are over 1% of the file.
        system_prompt: Replaces the rows' own system prompts.
    """

    path: str
    config: str | list[str] | None = None
    split: str | None = None
    eval_split: str | None = None
    eval_path: str | None = None
    eval_count: NonNegativeInt | Literal["all"] | None = None
    filters: dict[str, Any] | None = None
    skip_invalid: bool = False
    system_prompt: str | None = None

    def read(
        self,
        from_row: Callable[[Row], Task],
        columns: Collection[str],
        prepare: Callable[[Iterable[Row]], Iterable[Row]] = iter,
        given: Iterable[Row] | None = None,
    ) -> Splits:
        """Read the training and evaluation tasks. `columns` help to find a header row below a title.

        `prepare` gets all the rows of a split before `from_row` gets any. A `system_prompt` only removes the rows' own
        system prompts, so that those do not affect the split. The caller adds the new one. `given` rows take the place
        of those at `path`.
        """

        def task_of(row: Row) -> Task:
            if self.system_prompt is None:
                return from_row(row)
            task = from_row(replace(row, values=row.values | dict.fromkeys(row.values.keys() & SYSTEM_COLUMNS)))
            if isinstance(task.prompt, str):
                return task
            return replace(task, prompt=[message for message in as_messages(task.prompt) if message.role != "system"])

        wanted = row_filter(self.filters or {})
        rows: Iterable[Row] = decoding_ahead(prepare(given or self._rows(self.split, columns)), wanted)
        tasks = tasks_from(rows, lambda row: task_of(row) if wanted(row) else None, self.skip_invalid)
        if not tasks:
            raise UsageError(f"No row of {self.path} passes the filters {self.filters}. Widen them.")
        if self.eval_path is not None:
            rows = read_rows(self.eval_path, split=self.eval_split, columns=columns)
        elif self.eval_split is not None and has_split(self.path, self.eval_split):
            rows = self._rows(self.eval_split, columns)
        else:
            return ([], tasks) if self.eval_count == "all" else hold_out(tasks, self.eval_count)
        tasks, eval_tasks = without_overlap(
            tasks, tasks_from(decoding_ahead(prepare(rows)), task_of, self.skip_invalid)
        )
        return tasks, hold_out(eval_tasks, self.eval_count)[1] if isinstance(self.eval_count, int) else eval_tasks

    def hide_from_sandboxes(self) -> None:
        for file in filter(None, [self.path, self.eval_path]):
            hide(user_path(file))

    def _rows(self, split: str | None, columns: Collection[str]) -> Iterable[Row]:
        path, config = self.path, self.config
        if isinstance(config, list) and is_data_set(path):
            return chain.from_iterable(read_rows(path, config=each, split=split) for each in config)
        return read_rows(path, config=config if isinstance(config, str) else None, split=split, columns=columns)
