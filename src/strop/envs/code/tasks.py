"""Convert a data set's row into a programming task, with tests in any of the common layouts.

The task's `info` has either `cases` (pairs of stdin and expected stdout) or `tests` (Python source). With `tests` it
also has the `names` that the reply must define, the `starter` code that the reply may continue, and a `prelude` that
runs before both the tests and the reply.
"""

import ast
import base64
import json
import pickletools
import re
import textwrap
import unicodedata
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from strop.core.task import Task
from strop.data.columns import MISSING, decoded, listed, lookup
from strop.data.prompts import prompt_of
from strop.data.rows import Row
from strop.data.tasks import InvalidRow
from strop.envs.code import source
from strop.envs.code.source import code_in, fenced, program_of
from strop.envs.math_prompts import with_instruction

PROMPT_COLUMNS = (
    *("question", "problem", "question_content", "problem_description", "problem_statement"),
    *("prompt", "messages", "text", "description", "instruction"),
)
NOT_IN_PROMPT = ("prompt", "instruction", "input", "examples")  # here these are starter code or tests
SOLUTION_COLUMNS = ("canonical_solution", "code", "solution", "solutions", "gold_standard_solution", "completion")
ENTRY_POINT = re.compile(r"(\w+)(\(\)\.\w+)?")
TEST_COLUMNS = (
    *("test", "tests", "test_list", "test_code", "unit_tests", "test_cases", "input_output"),
    *("public_tests", "private_tests", "generated_tests", "public_test_cases", "private_test_cases"),
    *("verification_info.test_cases", "reward_model.ground_truth"),
)
INPUT_KEYS = ("inputs", "input", "stdin")
OUTPUT_KEYS = ("outputs", "output", "expected_output", "expected", "stdout")
MAX_UNPACKED_BYTES = 1 << 28
# The result is round-tripped through JSON, so that a tuple equals the list in the file.
CALLS = """import json as _json
for _arguments, _accepted in _json.loads({cases!r}):
    assert _json.loads(_json.dumps({name}(*_arguments))) in _accepted
"""


@dataclass
class Tests:
    """A row's tests. If `function` is set, the inputs of `cases` are its arguments and not stdin.

    `examples` are the tests that the prompt may show: all but the last of a list.
    """

    sources: list[str] = field(default_factory=list)
    examples: list[str] = field(default_factory=list)
    cases: list[tuple[Any, Any]] = field(default_factory=list)
    function: str | None = None


def task_of(row: Row, prompt_column: str | None, tests_column: str | None, shown_tests: int) -> Task:
    columns = [name for name in PROMPT_COLUMNS if name in row.values]
    column = prompt_column or next(
        (name for name in columns if _first_value(row.values, name)), next(iter(columns), None)
    )
    if column is None:
        raise InvalidRow(
            f'there is no column "prompt", "question" or "text", only {", ".join(row.values):.300}. '
            "Rename one, or set prompt_column."
        )
    prompt, tests = prompt_of(row, column, NOT_IN_PROMPT), _read_tests(row, tests_column)
    starter = _text(row, "starter_code")
    prelude = "from typing import *\n" if starter else ""  # LeetCode's starter code assumes this import
    # HumanEval's prompt is code to complete, and its tests may use that code's other functions.
    code = _text(row, column).replace("\N{NO-BREAK SPACE}", " ")
    if not starter and (given := source.complete_starter(code)):
        request = replace(row, values=row.values | {column: "Complete this Python code."})
        prompt, starter, prelude = prompt_of(request, column, NOT_IN_PROMPT), code, given
    elif column != "prompt":
        prelude += source.complete_starter(_text(row, "prompt"))
    solution = _solution(row, starter)
    entry_point = str(_first_value(row.values, "entry_point") or tests.function or "").strip()
    entry_point = unicodedata.normalize("NFKC", entry_point)  # as Python reads a name
    info: dict[str, Any]
    if tests.sources or entry_point:
        info = _unit_tests(row, tests, entry_point, prelude, solution) | {"starter": starter}
        hint = _hint(f"{prompt} {starter}", info["names"], tests.examples[:shown_tests])
    else:
        info = {"cases": _stdio_cases(tests.cases)}
        hint = "The program reads standard input and writes standard output."
    if solution:
        info["gold_reply"] = fenced(solution)
    shown = fenced(starter) if starter and starter.strip() not in str(prompt) else ""
    for part in filter(None, [shown, hint]):
        prompt = with_instruction(prompt, part, None)
    return Task(prompt, info=info, source=row.where)


def _unit_tests(row: Row, tests: Tests, entry_point: str, prelude: str, solution: str) -> dict[str, Any]:
    if entry_point and not ENTRY_POINT.fullmatch(entry_point):
        raise InvalidRow(f"the entry point {entry_point!r:.60} is not the name of a function.")
    setup = [*_texts(row, "test_imports"), *_texts(row, "test_setup_code")]
    text = "\n".join([*setup, *(tests.sources or [_call_tests(tests.cases, entry_point)])])
    tree, given = source.parsed(text, "the test code"), source.parsed(prelude, "the prompt")
    free = source.undefined(text)
    reference = ast.Module([], [])
    with suppress(InvalidRow):  # it may be in another language
        reference = source.parsed(solution, "")
    solved = source.definitions(reference)
    stubs = source.stubs(given)
    if stubs and entry_point and entry_point.partition("(")[0] not in source.definitions(given):
        raise InvalidRow(f'the entry point is "{entry_point}", but the code to complete defines "{stubs[-1]}".')
    if _has_uncalled_check(tree):
        if not (entry_point := entry_point or "".join((stubs or solved)[-1:])):
            raise InvalidRow('the tests define check(candidate), and no "entry_point" names the function to check.')
        text += f"\ncheck({entry_point})"
    names = (free & set(solved)) - set(source.definitions(given)) | set(stubs) | source.solution_imports(tree)
    modules = source.modules(tree, free - names)
    if entry_point:
        names.add(entry_point.partition("(")[0])
    elif not solved and not stubs:
        names |= source.non_builtins(free) - modules - set(source.definitions(given))
    if not names and not re.search(r"^import solution\b", text, re.MULTILINE):
        raise InvalidRow('the tests use no function that is left for the reply to define. Name it in "entry_point".')
    # MBPP's tests rely on the imports of its reference solutions.
    wanted = source.non_builtins(free) - names - modules
    needed = [*(f"import {name}" for name in sorted(modules)), *(source.imports(reference, wanted) if wanted else ())]
    return {"tests": "\n".join([*needed, text]), "names": sorted(names), "prelude": prelude}


def _has_uncalled_check(tree: ast.Module) -> bool:
    defined = any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in tree.body)
    return defined and not any(isinstance(node, ast.Name) and node.id == "check" for node in ast.walk(tree))


def _hint(prompt: str, names: list[str], examples: list[str]) -> str:
    """Name the function and show example tests if the problem does not, as in MBPP."""
    forms = [name if "_" in name else rf"(def |class |`){name}\b|\b{name}\(" for name in names]  # not just a word
    if all(re.search(form, prompt) for form in forms):
        return ""
    hint = f"Define {' and '.join(f'`{name}`' for name in names)}."
    return f"{hint} It must pass tests like this:\n\n{fenced(chr(10).join(examples))}" if examples else hint


def _solution(row: Row, starter: str) -> str:
    value = _first_value(row.values, *SOLUTION_COLUMNS)
    if isinstance(several := listed(value), list):
        value = next(iter(several), "")
    if not isinstance(value, str):
        return ""
    code = code_in(value) if value.lstrip().startswith("```") else value.replace("\r\n", "\n")
    return program_of(code, starter)


def _text(row: Row, column: str) -> str:
    value = _first_value(row.values, column)
    return value.replace("\r\n", "\n") if isinstance(value, str) else ""


def _texts(row: Row, column: str) -> list[str]:
    value = listed(_first_value(row.values, column)) or []
    return [str(text) for text in (value if isinstance(value, list) else [value])]


def _read_tests(row: Row, column: str | None) -> Tests:
    tests = Tests(function=_first_value(row.values, "fn_name", "metadata.func_name", "verification_info.fn_name"))
    for name in [column] if column else TEST_COLUMNS:
        _add_tests(tests, _first_value(row.values, name), name)
    if not (tests.sources or tests.cases or column) and _first_value(row.values, *OUTPUT_KEYS) is not None:
        _add_cases(tests, row.values, "output")
    if not (tests.sources or tests.cases):
        wanted = f'"{column}"' if column else '"test", "test_list", "test_cases" or "input_output"'
        raise InvalidRow(
            f"there are no tests in a column {wanted}. The row has {', '.join(row.values):.300}. "
            "Fill one in, or set tests_column."
        )
    return tests


def _first_value(values: dict[str, Any], *names: str) -> Any:
    """The first non-empty value among these columns. It is not stripped, because white space matters in code."""
    for name in names:
        value = lookup(values, name)
        is_blank = isinstance(value, str) and not value.strip()
        if value not in (MISSING, None, []) and value == value and not is_blank:  # NaN is missing in pandas
            return value
    return None


def _stdio_cases(cases: list[tuple[Any, Any]]) -> list[list[str]]:
    texts = [[_stdio_text(given), _stdio_text(expected)] for given, expected in cases]
    if not any(expected.strip() for _, expected in texts):
        raise InvalidRow("every expected output is empty, so a program that does nothing would pass.")
    return texts


def _call_tests(cases: list[tuple[Any, Any]], name: str) -> str:
    """The source of tests that call the function with each input."""
    # APPS wraps every result in a list, in some of its rows.
    wrapped = all(isinstance(expected, list) and len(expected) == 1 for _, expected in cases)
    table = []
    for given, expected in cases:
        if isinstance(given, str):  # LiveCodeBench: a line of JSON for each argument
            given, expected = [decoded(line) for line in given.splitlines() if line.strip()], decoded(str(expected))
        table.append([given if isinstance(given, list) else [given], [expected, *(expected if wrapped else ())]])
    try:
        return CALLS.format(cases=json.dumps(table), name=name)
    except (TypeError, ValueError, RecursionError):
        raise InvalidRow("an argument or a result cannot be written as JSON.") from None


def _add_tests(tests: Tests, value: Any, column: str) -> None:
    if column == "private_test_cases" and isinstance(value, str) and not value.lstrip().startswith("["):
        value = _unpacked(value)
    match listed(value):
        case None:
            pass
        case str(source) if not source.lstrip().startswith(("[", "{")):
            tests.sources.append(textwrap.dedent(source.replace("\r\n", "\n")) if source[:1].isspace() else source)
        case list(items) if all(isinstance(item, str) for item in items):
            statements = [item.strip() for item in items if item.strip()]
            tests.sources += statements
            tests.examples += statements[:-1]
        case list(items) if all(isinstance(item, dict) for item in items):
            for item in items:
                tests.function = tests.function or item.get("fn_name")
                tests.cases.append(_pair(item, column))
        case list(items) if all(isinstance(item, list) and len(item) == 2 for item in items):
            tests.cases += map(tuple, items)
        case dict(table):
            _add_cases(tests, table, column)
        case other:
            raise InvalidRow(f'the column "{column}" is {other!r:.60}, not Python source or a list of tests.')


def _add_cases(tests: Tests, table: dict[str, Any], column: str) -> None:
    tests.function = tests.function or table.get("fn_name")
    given, expected = _pair(table, column)
    if "outputs" in table:
        given, expected = listed(given), listed(expected)
    if not (isinstance(given, list) and isinstance(expected, list)):
        tests.cases.append((given, expected))
    elif len(given) != len(expected):
        raise InvalidRow(f'the column "{column}" has {len(given)} inputs and {len(expected)} outputs.')
    else:
        tests.cases += zip(given, expected, strict=True)


def _pair(table: dict[str, Any], column: str) -> tuple[Any, Any]:
    found = [[table[key] for key in keys if key in table] for keys in (INPUT_KEYS, OUTPUT_KEYS)]
    if not all(found):
        raise InvalidRow(f'a test in "{column}" needs "input" and "output", and has {", ".join(map(str, table)):.200}.')
    return found[0][0], found[1][0]


def _stdio_text(value: Any) -> str:
    """A test's input or output as text. Some rows give it as a list of lines."""
    lines = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise InvalidRow(f'{value!r:.60} is not text to read or print. To call a function, give its "entry_point".')
    return "\n".join(map(str, lines)).replace("\r\n", "\n").encode(errors="replace").decode()


def _unpacked(text: str) -> str:
    """Decode LiveCodeBench's compressed, pickled tests by reading the opcodes, because unpickling can run code."""
    try:
        pickled = zlib.decompressobj().decompress(base64.b64decode(text), MAX_UNPACKED_BYTES)
        return next(argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str))
    except (ValueError, zlib.error, StopIteration):
        raise InvalidRow(f'"private_test_cases" is damaged, or holds over {MAX_UNPACKED_BYTES >> 20} MiB.') from None
