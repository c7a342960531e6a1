"""Tools: generate the JSON schemas of Python functions, and execute a model's calls to them and to servers' tools."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from strop.chat.formats import arguments_of
from strop.core.concurrency import in_daemon_thread
from strop.core.errors import UsageError, nearest
from strop.core.message import Message
from strop.core.trace import Trace
from strop.core.user_code import UserCodeError, UserCodeTimeout, run_user_code
from strop.envs.tool_results import Piece, content_of, pieces_of

MAX_CALLS_PER_TURN = 64


class Tool:
    """A sync or async function. A parameter annotated `Trace` gets the rollout's trace, and is not in the schema."""

    def __init__(self, function: Callable[..., Any]) -> None:
        named = getattr(function, "func", function)  # a partial has no name or docstring of its own
        self.name: str = getattr(named, "__name__", type(named).__name__)
        if not callable(function) or not self.name.isidentifier():
            raise UsageError(f"A tool is a function with a name, not {function!r:.80}. Define it with def.")
        self._function = function
        docstring = docstring_parser.parse(inspect.getdoc(named) or "")
        try:
            parameters = _named_parameters(function)
            self._trace_names = [parameter.name for parameter in parameters if parameter.annotation is Trace]
            notes = {entry.arg_name: entry.description for entry in docstring.params if entry.description}
            # Fields use aliases, so that a parameter may have any name, even "json" or "_id".
            fields: dict[str, Any] = {
                f"field_{index}": _field(parameter, notes.get(parameter.name))
                for index, parameter in enumerate(parameters)
                if parameter.annotation is not Trace
            }
            config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
            self._arguments = create_model(self.name, __config__=config, **fields)
            schema = self._arguments.model_json_schema(schema_generator=_Untitled)
        except (PydanticUserError, NameError, ValueError) as error:
            raise UsageError(
                f'The tool "{self.name}" has a parameter that JSON cannot fill: {str(error).splitlines()[0]:.120} '
                "Use named parameters of types such as str, int, list and dict."
            ) from None
        schema = {"type": "object"} | {key: schema[key] for key in ("properties", "required", "$defs") if key in schema}
        definition = {"name": self.name, "description": (docstring.description or "").strip(), "parameters": schema}
        self.schema = {"type": "function", "function": definition}

    def bind(self, arguments: Mapping[str, Any], trace: Trace) -> Callable[[], Any]:
        """Bind the arguments to the function. Raises `ValidationError` if they do not fit the signature."""
        checked = self._arguments.model_validate(arguments)
        fields = self._arguments.model_fields
        given = {str(fields[key].alias): value for key, value in checked if key in checked.model_fields_set}
        return partial(self._function, **given, **dict.fromkeys(self._trace_names, trace))


class ToolError(Exception):
    """A server refused a call, or reported that its tool failed. The model is told."""


@dataclass(frozen=True)
class RemoteTool:
    """A tool on a server, which supplies the JSON schema of its parameters and checks the arguments itself."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    call: Callable[[dict[str, Any]], Awaitable[Any]]

    @property
    def schema(self) -> dict[str, Any]:
        definition = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": definition}

    def bind(self, arguments: Mapping[str, Any], trace: Trace) -> Callable[[], Any]:
        return partial(self._send, dict(arguments))

    async def _send(self, arguments: dict[str, Any]) -> Any:
        # A model can write NaN or half of a surrogate pair. That must raise here, and not break a shared connection.
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
        return await self.call(arguments)


class Toolbox:
    """An environment's tools. An invalid or failed call returns an error message to the model as the tool's reply."""

    def __init__(
        self, functions: Iterable[Callable[..., Any] | RemoteTool], timeout_seconds: float | None, max_chars: int
    ) -> None:
        self.functions = list(functions)
        self._tools: dict[str, Tool | RemoteTool] = {}
        for tool in (each if isinstance(each, RemoteTool) else Tool(each) for each in self.functions):
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise UsageError(f'Two tools are called "{tool.name}". Rename one.')
        self.schemas: list[dict[str, Any]] = [tool.schema for tool in self._tools.values()]
        self._timeout_seconds = timeout_seconds
        self._max_chars = max_chars

    async def answer(self, message: Message, trace: Trace, with_images: bool = False) -> list[Message]:
        """Run the message's tool calls concurrently, and return the replies in call order.

        Without `with_images`, the replies are only text.
        """
        calls = message.tool_calls
        running = [
            asyncio.create_task(self._result(call["function"], trace, with_images))
            for call in calls[:MAX_CALLS_PER_TURN]
        ]
        try:
            results = await asyncio.gather(*running)
        finally:
            for task in running:  # gather leaves the others running when one fails
                task.cancel()
        results += [f"Error: at most {MAX_CALLS_PER_TURN} calls are made in one turn."] * (len(calls) - len(results))
        contents = (content_of([each] if isinstance(each, str) else each, self._max_chars) for each in results)
        return [
            Message(role="tool", tool_call_id=call["id"], name=call["function"]["name"], content=content)
            for call, content in zip(calls, contents, strict=True)
        ]

    async def _result(self, call: Mapping[str, str], trace: Trace, with_images: bool) -> str | list[Piece]:
        """The tool's result, or the text of an error."""
        name = call["name"]
        try:
            arguments = arguments_of(call["arguments"])
        except ValueError as error:
            return f"Error: the call's arguments cannot be read: {error}."
        if name not in self._tools:
            return f'Error: there is no tool "{name:.80}". {nearest(name[:80], self._tools)}'
        try:
            bound = self._tools[name].bind(arguments, trace)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
            return f"Error: wrong arguments for {name}. {'; '.join(problems)}."

        async def run() -> list[Piece]:
            value = bound() if inspect.iscoroutinefunction(bound) else await _in_thread(bound)
            value = await value if inspect.isawaitable(value) else value
            return pieces_of(value, with_images)

        try:  # a RolloutError propagates: it is the environment's fault, and must not affect the model's reward
            return await run_user_code(run, self._timeout_seconds)
        except UserCodeTimeout:
            return f"Error: {name} took over {self._timeout_seconds:g} seconds."
        except UserCodeError as raised:
            return f"Error: {type(raised.error).__name__}: {raised.error}".removesuffix(": ")


def _in_thread(function: Callable[[], Any]) -> asyncio.Future[Any]:
    def call() -> Any:
        try:
            return function()
        except (StopIteration, SystemExit, KeyboardInterrupt) as error:  # none can pass through an asyncio future
            raise RuntimeError(repr(error)) from error

    return asyncio.wrap_future(in_daemon_thread(call))


def _named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    bound = getattr(function, "keywords", {})  # arguments bound by a partial are hidden from the model
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    if any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters):
        raise ValueError("it is positional-only.")
    return [
        parameter
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and parameter.name not in bound
    ]


def _field(parameter: inspect.Parameter, note: str | None) -> tuple[Any, Any]:
    annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
    default = ... if parameter.default is parameter.empty else parameter.default
    described: dict[str, Any] = {"description": note} if note else {}
    return annotation, Field(default, alias=parameter.name, **described)


class _Untitled(GenerateJsonSchema):
    """Omits field titles, which only repeat the name and cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
