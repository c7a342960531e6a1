"""Turn JSON schemas into parts of llguidance grammars."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher, regex_to_lark

from strop.chat.formats import Schema, as_mapping, nested_deeper_than

MAX_CHARACTERS = 2**18
MAX_DEPTH = 48  # of the schema as JSON, in which each nested object takes two levels
MAX_PROPERTIES = 512  # of one object. Compiling takes quadratic time
MAX_REFERENCE_DEPTH = 2048  # llguidance follows references by recursion, and a stack overflow would end the process
MAX_ALTERNATIVES = 1024
ANY_TEXT = "/(?s:.*)/"

# Without a bound, a weak model can write white space until it reaches the token limit.
_WHITESPACE = r"\x20|\n[\x20\t]{0,40}"
_FORMATS = "date date-time duration email hostname ipv4 ipv6 time uri uuid".split()
_DEFINITIONS = ("$defs", "definitions")
_SCHEMA_TABLES = (*_DEFINITIONS, "properties", "patternProperties")
_NAME_LISTS = ("properties", "patternProperties", "required")
_VALUES = ("const", "enum", "default", "examples")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "nullable", "$schema", "$comment"}


def check_schema(schema: Schema, strict: bool) -> None:
    """Raise `ValueError` if the schema is over a limit, or if llguidance cannot enforce it."""
    if nested_deeper_than(MAX_DEPTH, schema):
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    if (size := len(json.dumps(schema, ensure_ascii=False))) > MAX_CHARACTERS:
        raise ValueError(f"it has {size:,} characters, and the limit is {MAX_CHARACTERS:,}")
    references: dict[str, int] = {}  # each one's greatest depth. A chain passes through each at most once
    for table, depth in _tables(schema, 1):
        if any(len(table[key]) > MAX_PROPERTIES for key in _NAME_LISTS if isinstance(table.get(key), Mapping | list)):
            raise ValueError(f"an object has more than {MAX_PROPERTIES} properties")
        if isinstance(reference := table.get("$ref"), str):
            references[reference] = max(depth, references.get(reference, 0))
        if depth > 1 and isinstance(table.get("$id"), str) and '"$ref"' in json.dumps(table):
            raise ValueError('"$id" inside a schema would change what its references mean')
    if sum(references.values()) > MAX_REFERENCE_DEPTH:
        raise ValueError(f"its {len(references):,} references could nest more than {MAX_REFERENCE_DEPTH:,} levels deep")
    check_grammar(f"start: {json_rule(schema, strict)}")


def _tables(node: object, depth: int) -> Iterator[tuple[Schema, int]]:
    if isinstance(node, Mapping):
        yield node, depth
    for child in node.values() if isinstance(node, Mapping) else node if isinstance(node, list) else ():
        yield from _tables(child, depth + 1)


def json_rule(schema: Schema, strict: bool = True) -> str:
    """A rule's body, for JSON that fits the schema. Unless `strict`, keywords that llguidance lacks are ignored."""
    options = {"whitespace_pattern": _WHITESPACE, "lenient": not strict}
    return f"%json {json.dumps({**_with_known_formats(schema), 'x-guidance': options})}"


def check_grammar(grammar: str) -> None:
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        reason = re.split(r"\n +\d+ \| ", messages[0])[0]  # what follows quotes the grammar
        reason = reason.rpartition("\nerror: " if "regex parse error" in reason else "JSON schema: ")[2]
        raise ValueError(" ".join(reason.split())[:300].rstrip("."))


def _with_known_formats(node: Any) -> Any:
    """A `format` that a validator does not know is only an annotation, but llguidance would refuse it."""
    if isinstance(node, list):
        return list(map(_with_known_formats, node))
    if not isinstance(node, Mapping):
        return node
    result = {}
    for key, value in node.items():
        if key in _SCHEMA_TABLES and isinstance(value, Mapping):
            result[key] = {name: _with_known_formats(schema) for name, schema in value.items()}
        elif key != "format" or value in _FORMATS:
            result[key] = value if key in _VALUES else _with_known_formats(value)
    return result


# The rest is for models that write each argument by itself, and strings without JSON's quotes and escapes.


def parameters_of(root: Schema, strict: bool) -> tuple[dict[str, Schema], list[str], Schema | None]:
    """The schema of each argument, the required names, and the schema of any other arguments that are asked for."""
    (schema, *others) = alternatives(root, root)
    known = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}
    if unknown := ["anyOf"] * bool(others) or sorted(schema.keys() - known if strict else ()):
        raise ValueError(f'"{unknown[0]}" at the top of a schema does not work with this model\'s tool calls')
    other, required = schema.get("additionalProperties"), list(schema.get("required", ()))
    listed = dict(schema.get("properties", {}))
    listed |= {name: other for name in required if name not in listed}
    properties = {name: as_mapping(value) for name, value in listed.items() if value is not False}
    is_open = other not in (None, False) or (other is None and "properties" not in schema)
    return properties, required, as_mapping(other) if is_open else None


def standalone(schema: Schema, root: Schema) -> Schema:
    """A part of `root`, with the definitions that it may refer to."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    whole = {**schema, **{key: root[key] for key in _DEFINITIONS if key in root}}
    if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(whole)):
        raise ValueError('with this model\'s tool calls, a "$ref" must name an entry of "$defs"')
    return whole


def alternatives(schema: Schema, root: Schema) -> list[Schema]:
    """Schemas whose union is this one. Each has at most one `type`, and no `$ref`, `anyOf` or the like at its top."""
    found, pending = [], [schema]
    for _ in range(MAX_ALTERNATIVES):
        if parts := list(_split(each := pending.pop(), root)):
            pending += reversed(parts)
        else:
            found.append(each)
        if not pending:
            return found
    raise ValueError(f"a value has more than {MAX_ALTERNATIVES} alternatives, or refers to itself")


def _split(schema: Schema, root: Schema) -> Iterator[Schema]:
    rest = dict(schema)
    if "$ref" in rest:
        target: Any = root
        for part in unquote(reference := rest.pop("$ref")).split("/")[1:]:
            target = target.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        if target is None or not reference.startswith("#"):
            raise ValueError(f"the reference {reference:.80} cannot be followed")
        yield _merged(rest, target)
    elif "allOf" in rest:
        yield _merged(*rest.pop("allOf"), rest)
    elif key := next((key for key in ("anyOf", "oneOf") if key in rest), None):
        yield from [_merged(rest, option) for option in rest.pop(key)]
    elif isinstance(rest.get("type"), list):
        yield from ({**rest, "type": kind} for kind in rest["type"])


def _merged(*schemas: object) -> Schema:
    merged: dict[str, Any] = {}
    for schema in schemas:
        for key, value in as_mapping(schema).items():
            if merged.setdefault(key, value) != value and key not in _ANNOTATIONS:
                raise ValueError(f'two "{key}" keywords for one value do not work with this model\'s tool calls')
    return merged


def text_terminal(schema: Schema) -> str:
    """A terminal's body, for the unescaped strings that fit the schema's lengths and pattern."""
    terms = [ANY_TEXT]
    if "minLength" in schema or "maxLength" in schema:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        terms = [f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/"]
    if pattern := schema.get("pattern"):  # a terminal must match the whole text, and has no anchors
        pattern = pattern[1:] if pattern.startswith("^") else f"(?s:.*){pattern}"
        pattern = pattern[:-1] if pattern.endswith("$") and not pattern.endswith("\\$") else f"{pattern}(?s:.*)"
        terms.append(f"/{regex_to_lark(pattern, 'dw')}/")
    return " & ".join(terms)
