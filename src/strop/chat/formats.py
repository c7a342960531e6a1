"""How each model family writes tool calls and reasoning, with a parser for each notation.

A template's format is the first entry of `FORMATS` that parses a call which the template rendered.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote

MAX_DEPTH = 32

# Patterns for a string in each notation. An unclosed one runs to the end, so that a search takes linear time.
JSON_STRING = r'"(?:[^"\\]|\\.)*+"?'
PYTHON_STRING = r"""(?P<quote>"{3}|'{3}|"|')(?:\\.|(?!(?P=quote)).)*+(?P=quote)?"""
GEMMA_STRING = r'<\|"\|>.*?(?:<\|"\|>|\Z)'

# What the parsers raise for malformed text. Python has literals that JSON lacks (`TypeError`), and its parser reports
# deep nesting as a `MemoryError`.
_PARSE_ERRORS = (ValueError, TypeError, SyntaxError, MemoryError)
_NOT_SPACE = re.compile(r"\S")
_STRING_KEYWORDS = {"pattern", "minLength", "maxLength", "format"}

Schema = Mapping[str, Any]
ToolSchemas = Sequence[Schema]


class Call(NamedTuple):
    """`arguments` is JSON text, or the model's raw text if that could not be parsed."""

    name: str
    arguments: str


# Parses a call's body, given the tool's name if that is outside the body. May raise any of `_PARSE_ERRORS`.
CallParser = Callable[[str, str, ToolSchemas], list[Call]]


def arguments_of(arguments: object) -> dict[str, Any]:
    """A call's arguments as a dict, whether they came as one or as JSON text."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}", strict=False)
        except RecursionError:
            raise ValueError("they are nested too deeply") from None
    if not isinstance(arguments, dict):
        raise ValueError("they are not a JSON object")
    if nested_deeper_than(MAX_DEPTH, arguments):
        raise ValueError("they are nested too deeply")
    return arguments


def nested_deeper_than(depth: int, parsed_json: object) -> bool:
    level: list[Any] = [[parsed_json]]
    for _ in range(depth + 1):
        nested = (value.values() if isinstance(value, dict) else value for value in level)
        level = [item for items in nested for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def json_arguments(name: str, body: str, tools: ToolSchemas) -> list[Call]:
    """`{"city": "Oslo"}`"""
    return [_call(name, body)]


def json_calls(name: str, body: str, tools: ToolSchemas) -> list[Call]:
    """`{"name": "weather", "arguments": {"city": "Oslo"}}`, or a list of those."""
    value = json.loads(body, strict=False)
    calls = []
    for call in value if isinstance(value, list) and value else [value]:
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise ValueError("the call has no name")
        arguments: object = next((call[key] for key in ("arguments", "parameters", "args") if call.get(key)), {})
        calls.append(_call(call["name"], arguments))
    return calls


def python_calls(name: str, body: str, tools: ToolSchemas) -> list[Call]:
    """`weather(city="Oslo")`, one to a line or in a list."""
    lines = [getattr(statement, "value", statement) for statement in ast.parse(body.strip()).body]
    calls = []
    for node in (item for line in lines for item in (line.elts if isinstance(line, ast.List) else [line])):
        if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
            raise ValueError("it is not a call with named arguments")
        calls.append(_call(ast.unparse(node.func), {keyword.arg: _literal(keyword.value) for keyword in node.keywords}))
    if not calls:
        raise ValueError("it holds no call")
    return calls


def gemma_arguments(name: str, body: str, tools: ToolSchemas) -> list[Call]:
    """`{city:<|"|>Oslo<|"|>}`"""
    pieces = body.split('<|"|>')
    key = re.compile(rf'{JSON_STRING}|([{{,])\s*([^\s{{}},:\[\]"]+)\s*:')  # under a grammar, nested values are JSON
    pieces[0::2] = [key.sub(lambda m: f'{m[1]}"{m[2]}":' if m[1] else m[0], piece) for piece in pieces[0::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return [_call(name, "".join(pieces))]


class Tagged:
    """A parser for `<parameter=city>Oslo</parameter>` and similar notations. `opening` captures the `key`.

    Values are not escaped, so a value may contain any of the tags.
    """

    def __init__(self, opening: str, closing: str) -> None:
        self._opening = re.compile(rf"\s*+{opening}")
        self._tag = re.compile(f"(?P<opening>(?={opening}))|{closing}")

    def __call__(self, name: str, body: str, tools: ToolSchemas) -> list[Call]:
        functions = (tool.get("function", tool) for tool in tools)
        schema = next((function.get("parameters") for function in functions if function.get("name") == name), None)
        arguments, end = {}, 0
        for opening, closing in self.arguments(body, 0, re.compile(r"\Z")):
            text, is_string = body[opening.end() : closing.start()], opening.groupdict().get("is_string")
            options = [{"type": "string"}] if is_string == "true" else _property(schema, opening["key"])
            arguments[opening["key"]] = _typed(text, [] if is_string == "false" else options)
            end = closing.end()
        if body[end:].strip():
            raise ValueError("an argument's tags are broken")
        return [_call(name, arguments)]

    def arguments(self, text: str, start: int, call_end: re.Pattern[str]) -> Iterator[tuple[re.Match[str], ...]]:
        """The opening and the closing tag of each argument of the call whose body begins at `start`."""
        while (opening := self._opening.match(text, start)) and (closing := self._close(text, opening.end(), call_end)):
            yield opening, closing
            start = closing.end()

    def _close(self, text: str, start: int, call_end: re.Pattern[str]) -> re.Match[str] | None:
        """Find the tag that ends a value: another argument or the call's end follows it, and inner tags balance."""
        balanced, unbalanced, depth = None, None, 0
        for tag in self._tag.finditer(text, start):
            if tag["opening"] is not None:
                if balanced or (depth := depth + 1) > MAX_DEPTH:
                    break
                continue
            after = _NOT_SPACE.search(text, tag.end())
            if not after or self._opening.match(text, after.start()) or call_end.match(text, after.start()):
                balanced, unbalanced = (None, unbalanced or tag) if depth else (tag, None)
            depth = max(depth - 1, 0)
        # If the value would run past the call's end and into other arguments, its own closing tag is missing.
        if unbalanced and (ended := call_end.search(text, start, unbalanced.start())):
            return None if self._tag.search(text, ended.end(), unbalanced.start()) else unbalanced
        return balanced or unbalanced


def _typed(text: str, options: Sequence[Schema]) -> Any:
    """Convert a tagged value by the tool's schema, which alone tells the string "7" from the number 7."""
    choices: list[object] = []
    types: list[object] = []
    for option in options:
        if listed := [option["const"]] if "const" in option else _as_list(option.get("enum")):
            choices += listed
        else:
            types += _as_list(option.get("type") or ("string" if _STRING_KEYWORDS & option.keys() else None))
        types += ["null"] if option.get("nullable") else []
    if text in choices:
        return text
    if text in ("null", "None") and ("null" in types or None in choices):
        return None
    # If the schema allows only strings, the value is a string even when it is not among the choices.
    others = [kind for kind in types if kind != "null"] + [c for c in choices if not isinstance(c, str | None)]
    if "string" in types or (choices and not others):
        return text
    try:
        try:
            value = json.loads(text, strict=False)
        except ValueError:
            (statement,) = ast.parse(text.strip()).body
            value = _literal(getattr(statement, "value", statement))
        json.dumps(value, allow_nan=False)
    except _PARSE_ERRORS:  # not a JSON value
        return text
    return value


def _property(root: object, key: str) -> list[Schema]:
    """The schemas that the parameter `key` may have, given the JSON schema of a tool's parameters."""
    objects = _options([root], root)
    listed = [properties[key] for each in objects if key in (properties := as_mapping(each.get("properties")))]
    return _options(listed or [each.get("additionalProperties") for each in objects], root)


def _options(schemas: list[object], root: object) -> list[Schema]:
    """These schemas, and all that they refer to through `$ref`, `anyOf`, `oneOf` and `allOf`."""
    found: dict[int, Schema] = {}
    while schemas:
        if not isinstance(schema := schemas.pop(), Mapping) or id(schema) in found:
            continue
        found[id(schema)] = schema
        schemas += [option for keyword in ("anyOf", "oneOf", "allOf") for option in _as_list(schema.get(keyword))]
        if isinstance(reference := schema.get("$ref"), str):
            target = root
            for part in unquote(reference).split("/")[1:]:
                children = {str(i): item for i, item in enumerate(target)} if isinstance(target, list) else target
                target = as_mapping(children).get(part.replace("~1", "/").replace("~0", "~"))
            schemas.append(target)
    return list(found.values())


def _as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def as_mapping(value: object) -> Schema:
    return value if isinstance(value, Mapping) else {}


def _call(name: str, arguments: object) -> Call:
    return Call(name, json.dumps(arguments_of(arguments), ensure_ascii=False))


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        names = {"true": True, "false": False, "null": None}
        return ast.Constant(names[node.id]) if node.id in names else node


def _literal(node: ast.AST) -> Any:
    return ast.literal_eval(_JsonNames().visit(node))


MAX_BROKEN_CALLS = 16  # after this many, a call ends at its first closing tag, which keeps parsing time linear
THINK = ("<think>", "</think>")


class _Block(NamedTuple):
    """The position in a text of one call, or of one list of calls."""

    start: int
    body_start: int
    end: int
    calls: list[Call]


@dataclass(frozen=True)
class Format:
    """A tool call is the regex `opening`, which may capture the tool's `name`, then a body, then the regex `closing`.

    `string` matches a quoted string in the body, inside which `closing` is only text.
    `framing` matches any other markup, which is removed from the reply's content.
    `as_sampled` is a regex and its replacement, for a model that writes a call differently from its template.
    """

    opening: str
    closing: str
    parse: CallParser
    string: str = JSON_STRING
    reasoning_tags: tuple[str, str] = THINK
    framing: str = "(?!)"
    content_with_reasoning_and_call: bool = True
    as_sampled: tuple[str, str] = ("(?!)", "")

    @property
    def reads_python(self) -> bool:
        """Whether an argument may be a Python literal, such as `True`."""
        return self.parse is python_calls or isinstance(self.parse, Tagged)

    def with_opening_tag(self, text: str, prompt: str) -> str:
        """A reply's text, preceded by the opening tag of the reasoning if the prompt ends with that tag."""
        return self.reasoning_tags[0] + text if prompt.rstrip().endswith(self.reasoning_tags[0]) else text

    def split_calls(self, text: str, tools: ToolSchemas) -> tuple[str, list[Call]]:
        """Split the calls from the rest of the text. A malformed call is kept, so that it can get an error message."""
        rest, calls, position = [], [], 0
        for block in self._blocks(text, tools):
            rest.append(text[position : block.start])
            calls += block.calls
            position = block.end
        return "".join(rest) + text[position:], calls

    def first_call_end(self, text: str, tools: ToolSchemas) -> tuple[int, str]:
        """Where to cut the text so that it has at most one call, and any bracket needed to close that call's list."""
        blocks = list(self._blocks(text, tools))
        if sum(len(block.calls) for block in blocks) < 2:
            return len(text), ""
        _, start, end, calls = blocks[0]
        if len(calls) > 1:
            bracket = "]" if text[start:end].lstrip().startswith("[") else ""
            for close in re.compile("[})]").finditer(text, start, end):
                if self._calls("", text[start : close.end()] + bracket, tools):
                    return close.end(), bracket
        return end, ""

    def end_of_calls(self, text: str, tools: ToolSchemas, count: int) -> int:
        """The position after the text's first `count` calls, or 0 if it has fewer."""
        for block in self._blocks(text, tools):
            if (count := count - len(block.calls)) <= 0:
                return block.end
        return 0

    def _blocks(self, text: str, tools: ToolSchemas) -> Iterator[_Block]:
        opening, closing = re.compile(self.opening, re.DOTALL), re.compile(rf"{self.closing}|\Z")
        position = broken = 0
        while call := opening.search(text, position):
            name, start = call.groupdict().get("name") or "", call.end()
            whole = self._after_values(text, start, closing) if broken < MAX_BROKEN_CALLS else start
            # A malformed call ends at its first closing tag, because its quotes may pair with the next call's.
            for place in (whole, start):
                end = next(closing.finditer(text, place))
                body = text[start : end.start()]
                if calls := self._calls(name, body, tools):
                    break
                broken += place == whole
            else:
                named = re.search(r'"name":\s*"([^"]*)"', body)
                calls = [Call(name or (named[1] if named else ""), body.strip())]
            position = end.end()
            yield _Block(call.start(), start, position, calls)

    def _after_values(self, text: str, start: int, closing: re.Pattern[str]) -> int:
        """A position between the last value of the body that begins at `start` and the call's closing tag."""
        if isinstance(self.parse, Tagged):
            return max((tag.end() for _, tag in self.parse.arguments(text, start, closing)), default=start)
        parts = re.compile(f"(?P<closing>{closing.pattern})|{self.string}", re.DOTALL).finditer(text, start)
        return next(part.start() for part in parts if part["closing"] is not None)

    def _calls(self, name: str, body: str, tools: ToolSchemas) -> list[Call]:
        """The calls in a body, or [] if it is malformed."""
        try:
            return self.parse(name, body, tools)
        except (*_PARSE_ERRORS, RecursionError):
            return []


_NAME = r"(?P<name>[^\s<>{}\[\]\"]*+)"
_KEY = r'(?P<key>[^<>"]*+)'

HERMES = Format("<tool_call>", "</tool_call>", json_calls)

FORMATS = {
    "Hermes, Qwen2.5, Qwen3": HERMES,
    "Qwen3.5, Qwen3-Coder, Nemotron": Format(
        rf"<tool_call>\s*(?:<function={_NAME}>)?",
        r"</function>\s*</tool_call>|</tool_call>",
        Tagged(rf"<parameter={_KEY}>\n?", r"\n?</parameter>"),
    ),
    "GLM, Laguna": Format(
        rf"<tool_call>\s*{_NAME}", "</tool_call>", Tagged(rf"<arg_key>{_KEY}</arg_key>\s*<arg_value>", "</arg_value>")
    ),
    "Llama 3": Format(
        r'\A\s*+(?:<\|python_tag\|>|(?=\{\s*"(?:name|type)".*"(?:parameters|arguments)"))',
        r"<\|eo[tm]_id\|>",
        json_calls,
    ),
    "Harmony (gpt-oss)": Format(
        rf" to=(?:functions\.)?{_NAME}(?:[^<]|<\|channel\|>|<\|constrain\|>){{0,40}}<\|message\|>",
        r"<\|call\|>",
        json_arguments,
        reasoning_tags=("<|channel|>analysis<|message|>", "<|end|>"),
        framing=r"<\|start\|>assistant|<\|channel\|>\w+",
        content_with_reasoning_and_call=False,
        as_sampled=(r"( to=[\w.]+)(<\|channel\|>commentary) json", r"\2\1 <|constrain|>json"),
    ),
    "Mistral": Format(
        rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?",
        r"(?=\[TOOL_CALLS\])|</s>",
        json_arguments,
        reasoning_tags=("[THINK]", "[/THINK]"),
    ),
    "Mistral 7B, Nemo": Format(r"\[TOOL_CALLS\]", "</s>", json_calls),
    "DeepSeek-V3": Format(
        rf"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>{_NAME}\s*```json)?",
        r"(?:```)?<｜tool▁call▁end｜>",
        json_arguments,
        framing="<｜tool▁calls▁(?:begin|end)｜>",
    ),
    "DeepSeek-V3.1": Format(
        rf"<｜tool▁call▁begin｜>{_NAME}(?:<｜tool▁sep｜>)?",
        "<｜tool▁call▁end｜>",
        json_arguments,
        framing="<｜tool▁calls▁(?:begin|end)｜>",
    ),
    "DeepSeek-V4": Format(
        rf'<｜DSML｜ ?invoke name="{_NAME}">',
        "</｜DSML｜ ?invoke>",
        Tagged(rf'<｜DSML｜ ?parameter name="{_KEY}" string="(?P<is_string>\w+)">', "</｜DSML｜ ?parameter>"),
        framing=r"</?｜DSML｜ ?\w*calls>",
    ),
    "Gemma 4": Format(
        rf"<\|tool_call>(?:call:)?{_NAME}",
        r"<tool_call\|>",
        gemma_arguments,
        GEMMA_STRING,
        reasoning_tags=("<|channel>thought", "<channel|>"),
    ),
    "LFM2": Format(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", python_calls, PYTHON_STRING),
    "OLMo 3": Format("<function_calls>", "</function_calls>", python_calls, PYTHON_STRING),
    "Inkling": Format(
        rf"(?:\A|<\|message_model\|>){_NAME}<\|content_invoke_tool_json\|>",
        r"<\|end_message\|>",
        json_calls,
        reasoning_tags=("<|content_thinking|>", "<|end_message|>"),
    ),
    "Muse": Format(
        rf'<atem:invoke name="{_NAME}">',
        "</atem:invoke>",
        Tagged(rf'<atem:parameter name="{_KEY}">', "</atem:parameter>"),
        reasoning_tags=("to=self<|message|>", "<|eom|>"),
        framing=r"<\|start\|>assistant| to=[^\s<]*+<\|message\|>|</?atem:function_calls>",
    ),
}
