"""Every setting and command in the manual is one that strop accepts."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer

from scripts import settings_page
from strop.cli.main import app
from strop.commands.config import from_arguments, resolve
from strop.envs.registry import _checked_options, env_names, find_loader
from tests.compatibility.interface import server_routes
from tests.manual.pages import PAGES, ROOT, blocks, code_in, commands, name

TABLES = dict(settings_page.tables())
COMMANDS = typer.main.get_command(app).commands
# Dotted names that are not settings. Any other must be one, so that a misspelt table cannot pass.
NOT_SETTINGS = re.compile(
    r"""
    [\w.]+\.(py|sh|json|jsonl|toml|yaml|md|txt|csv|safetensors|bin)  # files
    | (strop|trace|task|chat|message|result|os|asyncio|functools)\.\w+     # Python
    | (agent|verifier|environment)\.\w+                            # Harbor's task.toml
    | (reward_model|verification_info|metadata)\.\w+               # columns of data sets
    | reward\.min                                                  # a filter on a column
    """,
    re.VERBOSE,
)
FOREIGN_TABLES = {"steps", "verifier.environment", "image"}  # of Harbor's task.toml, and the text for an image


def check(values):
    for env in resolve(values)[0].env:
        if ".py" not in env.name:
            _checked_options(env.name, find_loader(env.name), env.options)


def check_command(command, *words):
    arguments = list(COMMANDS[command].make_context(command, list(words)).params.get("arguments") or [])
    if arguments and arguments[0].endswith(".toml") and not Path(arguments[0]).exists():
        arguments[0] = "examples/math/math.toml"  # in place of the reader's own file
    check(from_arguments(arguments))


def check_toml(text):
    values = tomllib.loads(text)
    if "args" in values or "filters" in values:  # a few lines of an [[env]] table
        values = {"env": [{"name": "verifiers", "id": "any"} if "args" in values else {"name": "skywork-math"}]}
        values["env"][0] |= tomllib.loads(text)
    if "project" not in values:  # a package's pyproject.toml
        check(values)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_commands_and_files_of_settings_are_accepted(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for block in blocks(page, "toml"):
        check_toml(block.content)
    for words in (words for block in blocks(page, "sh", "console") for words in commands(block)):
        if words[0] == "strop":
            check_command(*words[1:])
    for words in (shlex.split(code) for code in code_in(page) if code.startswith("strop ")):
        options = [option for parameter in COMMANDS[words[1]].params for option in parameter.opts]
        assert {word for word in words if word.startswith("--")} <= {"--help", *options}


def unknown_settings(page):
    """Each `table.key` and `[table]` in the page's text that is neither a setting nor listed in NOT_SETTINGS."""
    unknown = []
    for code in code_in(page):
        if table := re.fullmatch(r"\[\[?([a-z_.]+)\]\]?", code):
            known = table[1] in TABLES or table[1] in FOREIGN_TABLES
        elif dotted := re.match(r"([a-z_]+(?:\.[a-z_0-9]+)+)( ?=|$)", code):
            known = is_setting(dotted[1]) or NOT_SETTINGS.fullmatch(dotted[1])
        else:
            continue
        if not known:
            unknown.append(code)
    return unknown


def is_setting(dotted):
    if re.match(r"env\.\d+\.|data\.filters\.", dotted):  # an environment's own options, and the data's own columns
        return True
    table, _, key = re.sub(r"^sandbox\.", "env.sandbox.", dotted).rpartition(".")
    return table in TABLES and key in TABLES[table].model_fields


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_settings_named_in_the_text_exist(page, tmp_path):
    if page.name == "migrating.md":  # only the last column of its tables is about strop
        text = re.sub(r"(?m)^\|.*\|(.*)\|$", r"\1", page.read_text(encoding="utf-8"))
        (page := tmp_path / page.name).write_text(text, encoding="utf-8")
    assert unknown_settings(page) == []


@pytest.mark.parametrize("code", ["optimiser.lr", "launch.slrum.nodes = 2", "[rolout]", "[[envs]]", "optimizer.rate"])
def test_a_misspelt_table_or_key_is_noticed(code, tmp_path):
    (page := tmp_path / "page.md").write_text(f"Set `optimizer.lr` in `[optimizer]`, and then `{code}`.")
    assert unknown_settings(page) == [code]


def test_the_architecture_page_lists_the_layers_that_are_enforced():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    (layers,) = [contract["layers"] for contract in contracts if contract["type"] == "layers"]
    enforced = {(str(row), package) for row, layer in enumerate(layers[::-1], 1) for package in layer.split(" | ")}
    text = (ROOT / "docs/project/architecture.md").read_text(encoding="utf-8")
    assert set(re.findall(r"(?m)^\| (\d+) \| `(\w+)` \|", text)) == enforced


def test_the_page_of_settings_is_current():
    assert settings_page.PAGE.read_text(encoding="utf-8") == settings_page.page(), "Run scripts/settings_page.py."


def test_every_setting_has_a_meaning():
    assert [key for kind in TABLES.values() for key, *_, meaning in settings_page.rows(kind) if not meaning] == []


def test_every_route_of_the_server_is_described():
    text = (ROOT / "docs/reference/inference.md").read_text(encoding="utf-8")
    described = set(re.findall(r"(?:[` ']|:8000)(/[\w/]+)", text))
    assert {route.split()[1].partition("?")[0] for route in server_routes()} - described == set()


def test_every_command_and_environment_is_in_the_manual():
    code = {text for page in PAGES for text in code_in(page)}
    code |= {" ".join(words[:2]) for page in PAGES for block in blocks(page, "sh") for words in commands(block)}
    assert {*(f"strop {command}" for command in COMMANDS if not COMMANDS[command].hidden), *env_names()} - code == set()
