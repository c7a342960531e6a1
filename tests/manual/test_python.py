"""The manual's Python runs, and a tiny model is evaluated on whatever environment an example builds."""

import ast
import inspect
from pathlib import Path

import openai
import pytest

import strop
from tests.manual.pages import PAGES, ROOT, blocks, name
from tests.runs import traces

pytestmark = pytest.mark.integration

EXAMPLES = {
    f"{name(page)}:{block.map[0] + 1}": block.content
    for page in PAGES
    for block in blocks(page, "python")
    if page.name not in ("tutorial.md", "migrating.md")  # each has a test of its own
}
SMALL = {"rollout": {"max_tokens": 4, "groups_per_step": 1, "group_size": 2}, "eval": {"tasks": 2}}


def assumed_names():
    """The names that the examples use without defining them."""

    def exact(trace):
        return float(trace.reply == trace.task.answer)

    async def my_agent(client, prompt):
        async with client:
            await client.chat.completions.create(model="any", messages=[{"role": "user", "content": prompt}])

    tasks = [strop.Task("Double 4.", answer="8")]
    return {
        **{"strop": strop, "openai": openai, "tasks": tasks, "notes": "Some notes.", "my_agent": my_agent},
        **{"exact": exact, "brevity": lambda trace: -len(trace.reply), "run_tests": exact},
        "my_env": strop.Env(tasks, rewards=[exact]),
    }


def compiled(source):
    """The value of a last line that is an expression is kept as `value`."""
    tree = ast.parse(source)
    if isinstance(last := tree.body[-1], ast.Expr):
        tree.body[-1] = ast.copy_location(ast.Assign([ast.Name("value", ast.Store())], last.value), last)
    return compile(ast.fix_missing_locations(tree), "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def env_of(source):
    code, names = compiled(source), assumed_names()
    if code.co_flags & inspect.CO_COROUTINE:  # some lines of a rollout

        async def lines(task, chat):
            await eval(code, names | {"task": task, "chat": chat})

        return strop.Env(names["tasks"], rollout=lines)
    exec(code, names)
    if "load" in names:
        return names["load"]()
    if isinstance(value := names.get("value"), strop.Env):
        return value
    tasks = [value] if isinstance(value, strop.Task) else names["tasks"]
    return strop.Env(tasks, rollout=names.get("play"), rewards=names.get("rewards", [names["exact"]]))


@pytest.mark.parametrize("source", EXAMPLES.values(), ids=EXAMPLES)
def test_an_example_runs(source, workdir, monkeypatch, tiny_vision):
    Path("examples").symlink_to(ROOT / "examples")
    rl = strop.rl
    monkeypatch.setitem(vars(strop), "rl", lambda config, **options: rl({**config, **SMALL, "steps": 1}, **options))
    model = {"model": str(tiny_vision())} if '"image"' in source else {}
    saved = traces(strop.evaluate({"env": [env_of(source)], **SMALL, **model}).output_dir, "*.jsonl")
    assert saved
    for trace in saved:
        assert trace["error"] is None
        assert any(node["message"]["role"] == "assistant" for node in trace["nodes"])


def test_the_script_that_is_ported_from_trl_trains_as_it_is_written(workdir, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    original, ported = (block.content for block in blocks(ROOT / "docs/start/migrating.md", "python"))
    assert len(ported.splitlines()) < 15
    names = {}
    exec(original.replace("max_steps=20", "max_steps=1, use_cpu=True, bf16=False, report_to=[]"), names)
    exec(ported, {})

    saved = traces(tmp_path / "runs" / "ported")
    rows = {row["prompt"]: row["team"] for row in names["dataset"]}
    replies = [trace["nodes"][-1]["message"]["content"] for trace in saved]
    assert [trace["reward"] for trace in saved] == names["routed"](replies, [rows[t["task"]["prompt"]] for t in saved])
    assert {trace["step"] for trace in saved} == set(range(1, 21))
    assert (tmp_path / "runs" / "ported" / "model" / "model.safetensors").exists()
