import os
import shutil
import subprocess
import time
from contextlib import ExitStack

import psutil
import pytest

import strop
from strop.run.launch.local import free_ports
from tests.run.launch.launched import Command, leaving_no_process, write_settings
from tests.run.runs import lines, small_run, traces


@pytest.fixture
def folder(tmp_path):
    with leaving_no_process(tmp_path):
        yield tmp_path


def test_a_mistake_that_a_child_finds_exits_2_and_is_said_once(tiny, folder):
    write_settings(folder, tiny())
    rl = Command(folder, "rl", "env.0.api_kye=1")
    assert rl.process.wait() == 2
    assert (rl.log.count('Did you mean "api_key"?'), rl.out) == (1, "")


def test_an_orchestrator_alone_must_be_told_where_the_others_are(tiny, folder):
    write_settings(folder, tiny())
    orchestrator = Command(folder, "orchestrator")
    assert orchestrator.process.wait() == 2
    assert "needs trainer.url and inference.urls" in orchestrator.error


def replies(run):
    return [[node["token_ids"] for node in trace["nodes"]] for trace in traces(run, "*.jsonl")]


@pytest.mark.parametrize(
    "changes",
    [{"launch": {"mode": "processes", "inference_servers": 2}}, {"trainer": {"processes": 2}}],
    ids=["processes", "inline-with-ranks"],
)
def test_an_env_object_learns_the_same_with_roles_in_children(tiny, folder, monkeypatch, changes):
    monkeypatch.chdir(folder)
    env = strop.Env([strop.Task(f"Task {n}") for n in range(8)], rewards=[lambda trace: len(set(trace.reply))])
    config = small_run(folder, tiny(), env=[env], steps=3, dtype="float32")
    inline = strop.rl(config | {"output_dir": "inline"})
    apart = strop.rl(config | changes)
    assert replies(apart.output_dir) == replies(inline.output_dir)
    for key in ("step", "reward", "grad_norm"):
        assert [row[key] for row in apart.metrics] == pytest.approx([row[key] for row in inline.metrics], rel=1e-3)
    assert (apart.model_dir / "model.safetensors").exists()


class Host:
    """A network namespace, within a user namespace that all the hosts share."""

    def __init__(self, stack, within=None):
        command = [*within.prefix, "unshare", "-n"] if within else ["unshare", "-Urn"]
        holder = stack.enter_context(subprocess.Popen([*command, "cat"], stdin=subprocess.PIPE))
        while psutil.Process(holder.pid).name() != "cat":
            assert holder.poll() is None
            time.sleep(0.01)
        self.pid, self.prefix = holder.pid, ["nsenter", "-t", str(holder.pid), "-U", "-n", "--preserve-credentials"]
        self.ip("link set lo up")

    def ip(self, *commands):
        subprocess.run([*self.prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def test_roles_on_three_hosts_find_each_other_in_an_awkward_order(tiny, folder, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin:/sbin")
    probe = "unshare -Urn ip link add name here type veth peer name there"
    if not shutil.which("nsenter") or subprocess.run(probe, shell=True, capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here")
    [port] = free_ports(1)
    tables = {
        "server": {"host": "10.0.1.2", "port": port},
        "inference": {"urls": [f"http://10.0.1.2:{port}"]},
        "trainer": {"url": f"http://10.0.2.2:{port}"},
    }
    write_settings(folder, tiny(), steps=3, launch={}, **tables)
    with ExitStack() as stack:
        hub = Host(stack)
        spokes = [Host(stack, within=hub), Host(stack, within=hub)]
        for net, host in enumerate(spokes, 1):
            link = f"link add name to{net} type veth peer name wire netns {host.pid}"
            hub.ip(link, f"addr add 10.0.{net}.1/24 dev to{net}", f"link set to{net} up")
            host.ip(f"addr add 10.0.{net}.2/24 dev wire", "link set wire up")

        orchestrator = Command(folder, "orchestrator", prefix=hub.prefix, key="shared")
        orchestrator.until(lambda: "Training" in orchestrator.log)  # it is now waiting for both
        trainer = Command(folder, "trainer", prefix=spokes[1].prefix, key="shared")
        server = Command(folder, "inference", prefix=spokes[0].prefix, key="shared")
        while orchestrator.process.poll() is None:
            assert server.process.poll() is None, server.log
            assert not trainer.process.poll(), trainer.log
            time.sleep(0.05)
        assert orchestrator.process.returncode == 0, orchestrator.log
        assert trainer.process.wait(30) == 0
        server.process.terminate()
        server.process.wait()
    rows = lines(orchestrator.run / "metrics.jsonl")
    assert [row["step"] for row in rows] == [1, 2, 3]
    assert all(row["grad_norm"] > 0 and row["mismatch_kl"] < 0.01 for row in rows)
