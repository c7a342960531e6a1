"""Call a reward function as its parameters ask: with a trace, as TRL does, or as verl does."""

import copy
import inspect
import json
import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any, Literal, SupportsInt

from strop.core.errors import UsageError
from strop.core.images import is_link, load_image, source_of
from strop.core.message import Message, as_messages, image_parts
from strop.core.task import Task, has_images, normalize_name
from strop.core.trace import Trace, split_prompt
from strop.rewards.reward import GroupReward, Reward, RewardFunction, as_list

Parameters = Mapping[str, inspect.Parameter]

TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
VERL_ARGUMENTS = ("solution_str", "ground_truth", "data_source", "extra_info")
IMAGE_ARGUMENTS = ("image", "images")
MAX_STEPS: ContextVar[int] = ContextVar("max_steps", default=0)
"""The run's `steps`, for `trainer_state.max_steps`."""


class _MaxSteps:
    """The value of `MAX_STEPS` at the time of use. A worker process, which has no run, is sent the number."""

    def __int__(self) -> int:
        return MAX_STEPS.get()

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


def style_of(fn: RewardFunction) -> Literal["trace", "trl", "verl"]:
    """Other parameters than the first may have any name, if they have defaults."""
    parameters = _parameters(fn)
    first = next(iter(parameters), "")
    if first in ("trace", "traces"):
        return "trace"
    telling = {first, *(name for name, each in parameters.items() if each.default is each.empty)}
    if telling.intersection(TRL_ARGUMENTS[:3]):
        return "trl"
    return "verl" if "solution_str" in parameters and telling.intersection(VERL_ARGUMENTS) else "trace"


def adapted(reward: Reward, tasks: Iterable[Task]) -> Reward:
    """The reward as a function of a trace or of a group. One that could not be called on these tasks is refused."""
    style, parameters = style_of(reward.fn), _parameters(reward.fn)
    if style == "trace":
        _check_takes_trace(reward, parameters)
        return reward
    if style == "verl":
        _check_given(reward, parameters, VERL_ARGUMENTS)
        truths = list(map(_ground_truth, tasks))
        if "ground_truth" in parameters and truths and truths.count(None) == len(truths):
            logging.getLogger("strop").warning(
                'The reward "%s" takes ground_truth, and no task has an answer, so it gets None. '
                "If the answers are in a column, set answer_column.",
                reward.name,
            )
        return Reward(partial(_as_verl, reward.fn), reward.weight, **_options(reward))
    names = ((*_columns(task), *IMAGE_ARGUMENTS) if has_images(task) else _columns(task) for task in tasks)
    columns = tuple(dict.fromkeys(chain.from_iterable(names)))
    _check_given(reward, parameters, (*TRL_ARGUMENTS, *columns))
    return GroupReward(partial(_as_trl, reward.fn, columns, _MaxSteps()), reward.weight, **_options(reward))


def compares_rollouts(reward: Reward) -> bool:
    """Whether a rollout's score may depend on the rest of its group. TRL's functions only score a group in one call."""
    return isinstance(reward, GroupReward) and getattr(reward.fn, "func", None) is not _as_trl


def _options(reward: Reward) -> dict[str, Any]:
    return {"name": reward.name, "timeout_seconds": reward.timeout_seconds}


def _parameters(fn: RewardFunction) -> Parameters:
    """A decorator's own parameters count, unless it only passes its arguments on."""
    try:
        own = inspect.signature(fn, follow_wrapped=False).parameters
        passes_on = all(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in own.values())
        return inspect.signature(fn).parameters if passes_on else own
    except (TypeError, ValueError):  # some built-in functions have no signature
        return inspect.signature(lambda trace: None).parameters


def _check_takes_trace(reward: Reward, parameters: Parameters) -> None:
    if hasattr(reward.fn, "__wrapped__") and parameters:  # a decorator may supply the other arguments
        return
    try:
        inspect.Signature(list(parameters.values())).bind(None)
    except TypeError:
        own = "(traces)" if isinstance(reward, GroupReward) else "(trace)"
        raise UsageError(
            f'The reward "{reward.name}" takes ({", ".join(parameters)}), so it cannot be called. Give it the '
            f"parameters {own}, TRL's (completions, **kwargs), or verl's (solution_str, ground_truth)."
        ) from None


def _check_given(reward: Reward, parameters: Parameters, names: Collection[str]) -> None:
    given = set(map(normalize_name, names))
    for name, parameter in parameters.items():
        if parameter.default is not parameter.empty or parameter.kind not in _NAMED:
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise UsageError(f'The reward "{reward.name}" must take "{name}" by name. Remove the "/" after it.')
        if normalize_name(name) not in given:
            raise UsageError(
                f'The reward "{reward.name}" needs the argument "{name}", and can only be given '
                f"{', '.join(names):.500}. Rename the parameter or a column, or give the parameter a default."
            )


_NAMED = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def _call(fn: RewardFunction, arguments: Mapping[str, Any]) -> Any:
    """Pass the arguments that `fn` takes. The column "Test Cases" also fits the parameter `test_cases`."""
    parameters = _parameters(fn)
    by_name = {normalize_name(name): value for name, value in arguments.items()}
    named = {
        name: arguments.get(name, by_name[normalize_name(name)])
        for name, parameter in parameters.items()
        if parameter.kind in _NAMED and normalize_name(name) in by_name
    }
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return fn(**{**arguments, **named} if takes_all else named)


def _columns(task: Task) -> dict[str, Any]:
    """What TRL would find in the task's row, other than its prompt."""
    info = task.info if isinstance(task.info, Mapping) else {}
    columns = {name: value for name, value in info.items() if isinstance(name, str) and name != "prompt"}
    return columns if task.answer is None or "answer" in columns else {"answer": task.answer, **columns}


def _takes_images(fn: RewardFunction) -> bool:
    return any(name in IMAGE_ARGUMENTS or each.kind is each.VAR_KEYWORD for name, each in _parameters(fn).items())


def _image_columns(task: Task) -> dict[str, Any]:
    """The prompt's images, decoded as `datasets` gives them to TRL."""
    parts = image_parts(as_messages(task.prompt))
    images = [load_image(source_of(part)).pixels() for part in parts if not is_link(part)]
    return {"image": next(iter(images), None), "images": images}


def _ground_truth(task: Task) -> Any:
    own = task.info.get("reward_model") if isinstance(task.info, Mapping) else None
    return own.get("ground_truth", task.answer) if isinstance(own, Mapping) else task.answer


def _as_verl(fn: RewardFunction, trace: Trace) -> Any:
    columns = _columns(trace.task)
    extra = columns.get("extra_info")
    arguments = {
        "solution_str": trace.reply,
        "ground_truth": _ground_truth(trace.task),
        "data_source": columns.get("data_source"),
        "extra_info": {**(extra if isinstance(extra, Mapping) else columns), "num_turns": len(trace.messages)},
    }
    return _call(fn, arguments)


def _as_trl(fn: RewardFunction, columns: Sequence[str], max_steps: SupportsInt, traces: Sequence[Trace]) -> Any:
    """Prompts and completions are text if the prompt was text in its file, and are messages otherwise.

    A chat template is applied either way, so a function that was written for messages gets them for any prompt.
    """
    details: list[dict[str, Any]] = [{} for _ in traces]

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for own, value in zip(details, values, strict=True):
            own[column] = value

    images = _image_columns(traces[0].task) if "images" in columns and _takes_images(fn) else {}  # a group has one task
    rows = [images | _columns(trace.task) for trace in traces]
    steps = [span.version for trace in traces for node in trace.nodes for span in node.versions]
    shared = {name: [row.get(name) for row in rows] for name in columns} | {
        "completion_ids": [_completion_ids(trace) for trace in traces],
        "trainer_state": SimpleNamespace(global_step=max(steps, default=0), max_steps=int(max_steps)),
        "log_metric": lambda name, value: log_extra(name, [value] * len(traces)),
        "log_extra": log_extra,
    }

    def as_chat() -> Any:
        prompts = [copy.deepcopy(trace.task.messages) for trace in traces]
        return _call(fn, shared | {"prompts": prompts, "completions": list(map(_completion, traces))})

    def as_text() -> Any:
        prompts = [_Text(_text_prompt(trace.task) or "") for trace in traces]
        return _call(fn, shared | {"prompts": prompts, "completions": [_Text(trace.reply) for trace in traces]})

    def with_details(result: Any) -> Any:
        if (scores := as_list(result)) is None or len(scores) != len(traces):
            return result  # the caller says what is wrong with it
        return [
            None if value is None or (isinstance(value, float) and math.isnan(value)) else own | {"score": value}
            for value, own in zip(scores, details, strict=True)
        ]

    return _first_fit([as_text, as_chat] if _text_prompt(traces[0].task) else [as_chat], with_details)


_misused: ContextVar[list[object]] = ContextVar("misused")


class _Text(str):
    """A string that notes when one of its characters is used as a message, even if the caller hides the error."""

    def __getitem__(self, key: Any) -> str:
        if isinstance(key, str):
            return self.get(key)
        part = super().__getitem__(key) if self else ""  # an empty reply must not hide how it is used
        return part if isinstance(key, slice) else _Text(part)

    def __iter__(self) -> Iterator[str]:
        return map(_Text, super().__iter__())

    def get(self, key: str, default: object = None) -> str:
        _misused.get([]).append(key)
        raise TypeError(f'This completion is text, so it has no "{key}".')


def _first_fit(calls: Sequence[Callable[[], Any]], finish: Callable[[Any], Any]) -> Any:
    """`finish` the result of the first call, awaited if need be, or of the next if it treats text as messages."""
    misused: list[object] = []

    async def awaited(pending: Any) -> Any:
        _misused.set(misused)
        with _ignoring_errors_if(misused):
            result = await pending
        return await _first_fit(calls[1:], finish) if misused else finish(result)

    _misused.set(misused)
    with _ignoring_errors_if(misused):
        result = calls[0]()
    if misused:
        return _first_fit(calls[1:], finish)
    return awaited(result) if inspect.isawaitable(result) else finish(result)


@contextmanager
def _ignoring_errors_if(misused: Sequence[object]) -> Iterator[None]:
    try:
        yield
    except Exception:
        if not misused:
            raise


def _text_prompt(task: Task) -> str | None:
    """The user's message, if the prompt is text or was text before a system prompt was added."""
    if isinstance(task.prompt, str):
        return task.prompt
    if isinstance(task.info, Mapping) and isinstance(task.info.get("prompt"), str):
        return next((message.content for message in reversed(as_messages(task.prompt)) if message.role == "user"), None)
    return None


def _completion(trace: Trace) -> list[Message]:
    """The messages from the model's first reply on. TRL has a tool call's arguments as a dict, and not as JSON."""
    messages = copy.deepcopy(split_prompt(trace)[1])
    for function in (call["function"] for message in messages for call in message.tool_calls):
        with suppress(TypeError, ValueError):
            function["arguments"] = json.loads(function["arguments"])
    return messages


def _completion_ids(trace: Trace) -> list[int]:
    return [token for node in trace.nodes for token in node.token_ids[node.sampled_mask].tolist()]
