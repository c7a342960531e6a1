import asyncio
import json
import subprocess
import tomllib
from pathlib import Path

import pytest

import strop
from strop import UsageError
from strop.envs.env import run_group
from strop.envs.registry import load_env
from strop.ipc.addresses import free_ports
from tests.chat.scripted import assert_token_exact, chat_with, play, tokenizer_for
from tests.envs.servers.running import HERE, serving
from tests.envs.test_tool_results import A, tool_messages
from tests.envs.test_tools import call, results
from tests.runs import small_run
from tests.venvs import python_with

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]  # the first test also installs OpenEnv

OWN_CLIENT = """
import json, sys
from openenv import GenericEnvClient

with GenericEnvClient(base_url=sys.argv[1]).sync() as client:
    steps = [client.reset(seed=int(sys.argv[2]), high=9)]
    for message in sys.argv[3:]:
        if not steps[-1].done:
            steps.append(client.step({"message": message}))
print(json.dumps([[step.observation["text"], step.reward] for step in steps]))
"""


@pytest.fixture(scope="module")
def python():
    return python_with("openenv", ["openenv==0.10.0"], HERE / "constraints-openenv.txt")


@pytest.fixture(scope="module")
def url(python):
    with serving(python, "openenv_server.py") as url:
        yield url


def load(url, **options):
    return load_env("openenv", {"url": url, **options})


def said(trace, role):
    return [message.content for message in trace.messages if message.role == role]


def test_a_text_episode_is_the_one_that_openenvs_own_client_sees(python, url):
    env, guesses = load(f"{url}/guess", options={"high": 9}), ["Hm", *"918273645"]
    assert not {task.info["seed"] for task in env.tasks} & {task.info["seed"] for task in env.eval_tasks}
    trace = play(env, guesses)
    command = [python, "-c", OWN_CLIENT, f"{url}/guess", str(trace.task.info["seed"]), *guesses]
    texts, rewards = zip(*json.loads(subprocess.check_output(command)), strict=True)
    assert said(trace, "user") == list(texts[:-1])
    assert list(trace.turn_rewards.values()) == list(rewards[1:])
    assert trace.reward == pytest.approx(0.9) and trace.rewards["done"] == 1


def test_a_structured_action_is_a_tool_and_the_episode_ends_when_it_is_done(url):
    replies = [call("step", distance="far") + call("step", distance=1), call("step", distance=2) * 2]
    env = load(f"{url}/walk", system_prompt="Walk.")
    chat, sampler = chat_with(tokenizer_for("smollm2"), [reply + "<|im_end|>" for reply in replies], env.tasks[0])
    (trace,) = asyncio.run(run_group(env, [chat], 30))
    assert said(trace, "system") == ["Walk."] and said(trace, "user") == ['{"position": 0, "goal": 3}']
    assert "distance: Input should be a valid integer" in results(trace)[0]
    assert results(trace)[1:] == ['{"position": 1, "goal": 3}']
    assert trace.reward == 1.25 and not trace.truncated
    assert_token_exact(trace, sampler)


def test_the_last_turns_action_still_earns_its_reward(url):
    trace = play(load(f"{url}/walk", max_turns=2, fields=["position"]), [call("step", distance=1)] * 2)
    assert said(trace, "user") == ["0"] and trace.truncated and trace.rewards == {"turns": 0.5, "done": 0}


def test_an_environments_own_tools_are_offered(url):
    trace = play(load(f"{url}/shout", fields=["metadata"]), [call("shout", text="hi") + call("shout"), "Done"])
    assert said(trace, "user") == ['{"task": "Shout."}']
    assert results(trace)[0] == "HI" and results(trace)[1].startswith("Error") and trace.reward == 1


def test_a_vision_model_sees_a_tools_image(url, tiny_vision, tmp_path):
    A.save(file := tmp_path / "a.png")
    (photo,) = tool_messages(tiny_vision(), load(f"{url}/shout"), call("photo", path=str(file)))
    assert (photo.content, photo.images) == ("A photo:", [A])


def test_rollouts_wait_for_a_server_that_has_one_session(url, caplog):
    env, tokenizer = load(f"{url}/walk"), tokenizer_for("smollm2")
    chats = [chat_with(tokenizer, [call("step", distance=1) + "<|im_end|>"] * 3, env.tasks[0])[0] for _ in range(5)]
    assert [trace.reward for trace in asyncio.run(run_group(env, chats, 60))] == [1.5] * 5
    assert caplog.text.count("max_concurrent_envs") == 1


def test_a_server_that_raises_hangs_or_dies_gives_errors_and_not_the_rewards_so_far(python):
    with serving(python, "openenv_server.py") as url:
        env, impatient = load(f"{url}/walk"), load(f"{url}/walk", timeout_seconds=1)
        cases = [(env, 98, "Out of order"), (impatient, 97, "took over"), (env, 99, "has died"), (env, 1, "reached")]
        for each, distance, words in cases:
            trace = play(each, [call("step", distance=1), call("step", distance=distance), "Done"])
            assert trace.reward is None and trace.error.kind == "env" and words in trace.error.message


def test_strop_rl_takes_steps_on_the_example(url, tiny, tmp_path):
    (table,) = tomllib.loads((Path(__file__).parents[2] / "examples/agents/openenv.toml").read_text())["env"]
    table |= {"url": f"{url}/guess", "eval_count": 2}
    first, *steps = strop.rl(small_run(tmp_path, tiny(), steps=2, env=[table])).metrics
    assert len(steps) == 2 and "eval/openenv/reward/done" in first
    for step in steps:
        assert step["errors"] == 0 and step["grad_norm"] > 0 and step["mismatch_kl"] < 1e-3


def test_a_mistake_is_explained(url):
    for address, options, message in [
        (f"http://127.0.0.1:{free_ports(1)[0]}", {}, "Check that it is running"),
        (f"{url}/nothing", {}, "404"),
        ("127.0.0.1:8000", {}, "must start with http"),
        (f"{url}/walk", {"fields": ["gaol"]}, 'Did you mean "goal"'),
        (f"{url}/guess", {"options": {"high": "nine"}}, "failed to reset"),
        (f"{url}/guess", {"options": {"seed": 1}}, "seed of its own"),
    ]:
        with pytest.raises(UsageError, match=message):
            load(address, **options)
