import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import strop
from strop import Env, MCPServer, RolloutError, Task, UsageError
from strop.envs import mcp
from strop.envs.registry import load_env
from strop.ipc.addresses import free_ports
from tests.chat.scripted import play
from tests.envs.servers.running import HERE, serving
from tests.envs.test_tool_results import A, tool_messages
from tests.envs.test_tools import call, env_with, results
from tests.runs import small_run, traces

pytestmark = pytest.mark.integration

COMMAND = [sys.executable, str(HERE / "mcp_server.py")]


def wait_until_gone(pid):
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)


def assert_failed(trace, words):
    assert trace.reward is None and not trace.rewards
    assert trace.error.kind == "env" and words in trace.error.message


def test_a_shared_server_keeps_its_state_and_shows_the_model_its_mistakes():
    env = env_with(MCPServer(COMMAND, shared=True, env={"KEY": "sesame"}))
    prompts = []

    def first(prompt):
        prompts.append(prompt)
        return call("add-note", text="é") + call("picture") + call("key")

    assert results(play(env, [first, "Done"])) == ["1", "A cat:\n[image]", "sesame"]
    assert '"name": "add-note", "description": "Keep a note."' in prompts[0] and '"required": ["text"]' in prompts[0]

    mistakes = [call("add-note", text=""), call("add-note"), call("add_note"), call("add-note", text="\ud800")]
    trace = play(env, ["".join(mistakes), call("read"), "Done"])
    *errors, notes = results(trace)
    assert trace.reward == 4 and notes == "é"
    for error, words in zip(errors, ["The note is empty.", "required", '"add-note"?', "Error"], strict=True):
        assert error.startswith("Error") and words in error


def test_each_rollout_has_a_server_whose_state_its_reward_reads():
    env = load_env(str(Path(__file__).parents[2] / "examples/agents/lights.py"), {})
    right = "".join(call("turn_on", room=room) for room in env.tasks[0].answer.split(","))
    wrong = play(env, [right + call("turn_on", room="shed") + call("lit_rooms"), "Done"])
    assert wrong.reward == 0 and 'no tool "lit_rooms"' in results(wrong)[-1]
    assert play(env, [right, "Done"]).reward == 1


def test_a_shared_server_that_dies_or_hangs_gives_errors_and_is_started_again(monkeypatch):
    server = MCPServer(COMMAND, shared=True)
    env = env_with(server)
    assert_failed(play(env, [call("die"), "Done"]), "has died")

    (pid,) = results(play(env, [call("pid"), "Done"]))
    killed_after_its_last_call = [call("read"), lambda prompt: os.kill(int(pid), signal.SIGKILL) or "Done"]
    assert_failed(play(env, killed_after_its_last_call), "has died")

    (pid,) = results(play(env, [call("pid"), "Done"]))
    hang = [call("hang"), lambda prompt: monkeypatch.setattr(mcp, "HEALTH_SECONDS", 0.2) or "Done"]
    assert_failed(play(env_with(server, tool_timeout_seconds=0.5), hang), "gave no answer")
    wait_until_gone(int(pid))


def test_a_server_at_a_url_gets_headers_and_gives_errors_once_it_is_dead():
    with serving(sys.executable, "mcp_server.py") as url:
        env = env_with(MCPServer(f"{url}/mcp?password=hidden", headers={"key": "sesame"}))
        assert results(play(env, [call("key"), "Done"])) == ["sesame"]
        assert_failed(play(env, [call("die"), "Done"]), "has died")
        assert_failed(trace := play(env, ["Done"]), "/mcp")
        assert "hidden" not in trace.error.message


def test_strop_rl_trains_on_the_rollouts_whose_server_lives(tiny, tmp_path):
    server, pids = MCPServer(COMMAND, tools=[]), []

    async def rollout(task, chat):
        await server.call("add-note", {"text": "a" + (await chat.say(task.prompt)).content})
        pids.append(int(await server.call("pid")))
        if len(pids) == 1:
            await server.call("die")

    async def letters(trace):
        notes = await server.call("read")
        assert notes == "a" + trace.reply
        return sum(map(ord, notes)) / 1e5

    env = Env([Task("One"), Task("Two")], tools=[server], rollout=rollout, rewards=[letters])
    sizes = {"groups_per_step": 1, "group_size": 3, "max_tokens": 8}
    steps = strop.rl(small_run(tmp_path, tiny(), steps=2, env=[env], rollout=sizes, eval={"every": 0})).metrics
    assert [step["errors"] for step in steps] == [1, 0] and all(step["grad_norm"] > 0 for step in steps)
    assert [record["reward"] for record in traces(tmp_path / "run") if record["error"]] == [None]
    assert len(set(pids)) == 6
    for pid in pids:
        wait_until_gone(pid)
    with pytest.raises(RolloutError, match="only while a rollout runs"):
        asyncio.run(server.call("read"))


def test_a_server_that_ignores_the_end_of_its_input_dies_with_strop():
    code = f"import strop; s = strop.MCPServer({COMMAND}, shared=True, env={{'LINGER': '600'}}); print(); input()"
    with subprocess.Popen([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (server,) = (child for child in psutil.Process(parent.pid).children() if child.cmdline() == COMMAND)
        parent.kill()
    wait_until_gone(server.pid)


@pytest.mark.parametrize(
    ("server", "options", "message"),
    [
        ("no-such-program --flag", {}, "could not be started.*no-such-program"),
        ([sys.executable, "-c", "pass"], {}, "could not be started"),
        ("CLOSED", {}, "could not be started or reached"),
        ("", {}, "command or its URL"),
        (COMMAND, {"tools": "read"}, "list of names"),
        (COMMAND, {"tools": ["reed"]}, 'Did you mean "read"'),
    ],
)
def test_a_mistake_is_explained(server, options, message):
    with pytest.raises(UsageError, match=message):
        MCPServer(f"http://127.0.0.1:{free_ports(1)[0]}/mcp" if server == "CLOSED" else server, **options)


def test_a_server_that_never_starts_is_given_up_on(monkeypatch):
    monkeypatch.setattr(mcp, "START_SECONDS", 0.2)
    with pytest.raises(UsageError, match=r"did not start within 0\.2 seconds"):
        MCPServer([sys.executable, "-c", "import sys; sys.stdin.read()"])


def test_a_vision_model_sees_a_tools_image_or_is_told_that_it_is_broken(tiny_vision, tmp_path):
    A.save(file := tmp_path / "a.png")
    photo, cat = tool_messages(
        tiny_vision(), env_with(MCPServer(COMMAND)), call("photo", path=str(file)) + call("picture")
    )
    assert (photo.content, photo.images) == ("A photo:", [A])
    assert cat.content.startswith("A cat:\nError:") and not cat.images
