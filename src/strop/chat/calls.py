"""Readers for the body of a tool call, one for each notation. Each raises `ValueError` if the body is broken."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

MAX_DEPTH = 32

ToolSchemas = Sequence[Mapping[str, Any]]


class Call(NamedTuple):
    """`arguments` is JSON text, or what the model wrote if that could not be read."""

    name: str
    arguments: str


# From the tool's name (if it stands outside the body), the body and the tools, to the calls in the body.
Reader = Callable[[str, str, ToolSchemas], list[Call]]


def arguments_of(arguments: object) -> dict[str, Any]:
    """A call's arguments as a dict, whether they came as one or as JSON text."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}", strict=False)
        except RecursionError:
            raise ValueError("they are nested too deeply") from None
    if not isinstance(arguments, dict):
        raise ValueError("they are not a JSON object")
    level: list[Any] = [arguments]
    for _ in range(MAX_DEPTH):
        nested = (value.values() if isinstance(value, dict) else value for value in level)
        level = [item for items in nested for item in items if isinstance(item, dict | list)]
        if not level:
            return arguments
    raise ValueError("they are nested too deeply")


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
    lines = [getattr(statement, "value", statement) for statement in _python(body).body]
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
    pieces[0::2] = [re.sub(r'([{,])\s*([^\s{},:\[\]"]+)\s*:', r'\1"\2":', piece) for piece in pieces[0::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return [_call(name, "".join(pieces))]


def tagged(opening: str, closing: str) -> Reader:
    """A reader for `<parameter=city>Oslo</parameter>` and its like. `opening` captures the key."""
    pattern = re.compile(f"{opening}(.*?)(?:({closing})|\\Z)", re.DOTALL)

    def read(name: str, body: str, tools: ToolSchemas) -> list[Call]:
        found = pattern.findall(body)
        if pattern.sub("", body).strip() or not all(closed for _, _, closed in found):
            raise ValueError("an argument's tags are broken")
        functions = (tool.get("function", tool) for tool in tools)
        function: Mapping[str, Any] = next((function for function in functions if function.get("name") == name), {})
        schemas = (function.get("parameters") or {}).get("properties") or {}
        return [_call(name, {key: _typed(text, schemas.get(key)) for key, text, _ in found})]

    return read


def _typed(text: str, schema: object) -> Any:
    """Between tags, the string "7" and the number 7 look alike. Only the tool's schema tells them apart."""
    types = _types(schema)
    if "string" in types and not ("null" in types and text in ("null", "None")):
        return text
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:
        (statement,) = _python(text).body
        return _literal(getattr(statement, "value", statement))
    except ValueError:
        return text


def _types(schema: object) -> list[object]:
    if not isinstance(schema, Mapping):
        return []
    own = schema.get("type")
    others = [kind for option in schema.get("anyOf") or () for kind in _types(option)]
    return [*(own if isinstance(own, list) else [own]), *others]


def _call(name: str, arguments: object) -> Call:
    try:
        return Call(name, json.dumps(arguments_of(arguments), ensure_ascii=False))
    except TypeError as error:  # Python has literals that JSON lacks
        raise ValueError(str(error)) from None


def _python(text: str) -> ast.Module:
    try:
        return ast.parse(text.strip())
    except (SyntaxError, MemoryError) as error:  # the parser reports deep nesting as a lack of memory
        raise ValueError(str(error)) from None


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        names = {"true": True, "false": False, "null": None}
        return ast.Constant(names[node.id]) if node.id in names else node


def _literal(node: ast.AST) -> Any:
    try:
        return ast.literal_eval(_JsonNames().visit(node))
    except TypeError as error:
        raise ValueError(str(error)) from None
