"""Which processes a run starts and what each is told, on nodes that only record their orders."""

import pytest

import strop
from strop.commands import launching
from strop.commands.config import resolve
from strop.commands.launching import role_settings, roles_of, why_not_portable
from strop.core.settings import stored
from strop.ipc.process import take_over
from tests.commands.nodes import FakeNode, launch_on

PROCESSES = {"mode": "processes"}
URL = "http://127.0.0.1:9"


def config(**values):
    return resolve({"output_dir": "run", "env": [{"name": "json-extract"}], **values})[0]


@pytest.fixture
def launch(monkeypatch, tmp_path):
    def run(*nodes, gpus=0, **values):
        return launch_on(monkeypatch, config(**values), *nodes, gpus=gpus)

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("STROP_API_KEY", raising=False)
    return run


@pytest.fixture
def settings_of(monkeypatch):
    def read(started):
        monkeypatch.setenv("STROP_HANDOVER", started.env["STROP_HANDOVER"])
        return role_settings({})[0]

    return read


@pytest.mark.parametrize(
    ("command", "values", "names"),
    [
        ("rl", {}, []),
        ("rl", {"trainer": {"processes": 2}}, ["trainer"]),
        ("rl", {"inference": {"backend": "vllm"}}, ["inference server"]),
        ("rl", {"launch": PROCESSES}, ["inference server", "trainer"]),
        (
            "rl",
            {"launch": PROCESSES | {"inference_servers": 2}},
            ["inference server 1", "inference server 2", "trainer"],
        ),
        ("rl", {"launch": PROCESSES, "inference": {"urls": [URL]}}, ["trainer"]),
        ("rl", {"launch": PROCESSES, "trainer": {"url": URL}}, ["inference server"]),
        ("sft", {"launch": PROCESSES | {"env_workers": 1}, "inference": {"backend": "vllm"}}, []),
        ("sft", {"launch": {"mode": "ray", "inference_servers": 2}}, ["trainer"]),
    ],
)
def test_only_the_roles_that_are_needed_and_not_elsewhere_are_started(command, values, names):
    assert [role.name for role in roles_of(config(device="cpu", **values), command) if not role.inline] == names


def test_weights_go_through_shared_memory_only_on_one_machine(launch):
    def folder(*nodes, **values):
        topology = launch(*nodes, **{"launch": PROCESSES, **values})["orchestrator"].topology
        assert topology.spill_dir == ("/disk" if topology.weights_dir == "/shm" else None)
        return topology.weights_dir

    a, b = FakeNode("a"), FakeNode("b")
    assert folder(a, b, b) == "/shm"
    assert folder(FakeNode("a"), FakeNode("a"), FakeNode("b")) is None
    assert folder(inference={"urls": [URL]}) is None
    assert folder(launch=PROCESSES | {"weights_dir": "mine"}) == "mine"


def test_a_role_reads_back_the_users_settings(launch, settings_of):
    given = {
        "model": 'odd "name"=é\\#.toml',
        "objective": {"preset": "grpo", "clip_high": 0.28},
        "optimizer": {"lr": 1e-7},
        "inference": {"backend": "vllm", "vllm": {"args": ["--a", '{"b": 1}']}},
        "launch": PROCESSES,
    }
    started = launch(**given)
    for name in ("trainer", "inference server"):
        assert settings_of(started[name]) == config(**given, env=[])
    assert started["orchestrator"].topology.servers == [started["inference server"].topology.own_url]


def test_an_environments_secrets_reach_only_the_orchestrator_and_no_command_line(launch, settings_of):
    given = {"launch": PROCESSES, "server": {"api_key": "hush1"}, "env": [{"name": "x", "api_key": "hush2", "a": None}]}
    started = launch(**given)
    assert "hush" not in repr([(role.command, role.topology) for role in started.values()])
    assert [name for name, role in started.items() if "hush2" in str(role.env)] == ["orchestrator"]
    handed = settings_of(started["orchestrator"])
    assert handed.env[0].options == {"api_key": "hush2", "a": None}
    assert stored(handed) == stored(config(**given))
    assert take_over() == {}


def test_each_run_has_a_key_of_its_own(launch):
    assert len({launch(launch=PROCESSES)["trainer"].topology.key for _ in range(2)}) == 2


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (strop.Env([strop.Task("a")], rewards=[len]), "only in this Python process"),
        ({"name": "__main__:load"}, "only in this Python process"),
        ({"name": "x", "judge": len}, "env.0.judge is not plain data"),
        ({"name": "x", "table": {1: 2}}, "env.0.table is not plain data"),
        ({"name": "x", "words": ["word"] * 20_000}, "120,000 bytes"),
    ],
)
def test_what_cannot_cross_a_process_is_named(launch, env, reason):
    assert reason in why_not_portable(config(env=[env]))
    with pytest.raises(strop.UsageError, match="cannot run in another process"):
        launch(env=[env], launch={"env_workers": 1})


def test_the_first_gpu_is_left_to_a_sampler_in_this_process(launch):
    assert set(launch(gpus=3, trainer={"processes": 2})["trainer"].env["CUDA_VISIBLE_DEVICES"].split(",")) == {"1", "2"}


def test_more_nodes_than_there_are_is_a_mistake():
    with pytest.raises(strop.UsageError, match="needs several machines"):
        launching.launch_others(config(trainer={"processes": 2, "nodes": 2}), "rl").__enter__()


def test_more_ranks_than_gpus_is_a_mistake(launch):
    with pytest.raises(strop.UsageError, match="needs a GPU for each process, and there are 2"):
        launch(gpus=2, trainer={"processes": 3})


def test_each_machine_divides_its_own_gpus(launch, tmp_path):
    a, b = FakeNode("a", gpus=4), FakeNode("b", gpus=4)
    sizes = {"trainer": {"processes": 4, "nodes": 2}, "launch": PROCESSES | {"inference_servers": 3, "env_workers": 1}}
    started = launch(a, b, a, b, a, b, b, rollout={"max_staleness": 1}, **sizes)
    assert {name: role.env.get("CUDA_VISIBLE_DEVICES") for name, role in started.items()} == {
        "orchestrator": None,
        "trainer": "0,1",
        "inference server 2": "2,3",
        "trainer's node 1": "0,1",
        "inference server 1": "2",
        "inference server 3": "3",
        "environment worker 1": None,
    }
    topology = started["orchestrator"].topology
    assert len({*topology.servers, topology.trainer, *topology.workers}) == 5
    assert started["inference server 2"].topology.own_url == topology.servers[1]
    assert started["trainer's node 1"].command[-1] == "--node-rank=1"
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("info", "words"), [({"sees_file": False}, "b, does not see the files in"), ({"version": "0"}, "b has strop 0,")]
)
def test_a_machine_that_cannot_take_part_is_refused_before_anything_starts(launch, info, words):
    a, b = FakeNode("a"), FakeNode("b", **info)
    with pytest.raises(strop.UsageError, match=words):
        launch(a, a, b, launch=PROCESSES)
    assert not a.started
