"""The directories that each release wrote. If one of these fails, change the code and never the directories."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from safetensors.torch import load_file

import strop
from strop.commands.config import from_arguments
from strop.viewer.app import create_app
from strop.viewer.runs import Runs
from tests.compatibility.release import RELEASES, date_the_weights
from tests.runs import lines, traces
from tests.tiny import reference, reference_logprobs


@pytest.fixture(params=sorted(folder.name for folder in RELEASES.iterdir()))
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASES / request.param, tmp_path / "release"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    date_the_weights()


def settings(run, *overrides):
    return from_arguments([f"{run}/config.toml", *overrides])


def place(trace):
    return trace["step"], trace["split"], trace["group"], trace["nodes"][-1]["token_ids"]


def test_this_release_is_among_them():
    assert (RELEASES / version("strop")).is_dir(), "Run `python -m tests.compatibility.release`."


def test_a_run_resumes_with_the_weights_that_it_had(release):
    before, trained = lines(Path("rl/metrics.jsonl")), reference("rl/model")
    after = strop.rl(settings("rl", "steps=4")).metrics
    assert (after[:-1], after[-1]["step"], after[-1]["errors"]) == (before, 4, 0)
    for trace in lines(Path("rl/traces/train-000004.jsonl")):
        ids, sampled, logprobs = (
            [value for node in trace["nodes"] for value in node[key]]
            for key in ("token_ids", "sampled_mask", "logprobs")
        )
        assert logprobs[-sum(sampled) :] == pytest.approx(
            reference_logprobs(trained, ids)[sampled[1:]].tolist(), abs=1e-4
        )


def test_a_run_with_images_and_lora_resumes_and_its_traces_can_be_scored_again(release):
    if not Path("images").exists():
        pytest.skip("this release took no images")
    before = lines(Path("images/metrics.jsonl"))
    assert strop.rl(settings("images", "steps=4")).metrics[:-1] == before
    strop.rl(settings("images", "steps=4", "output_dir=whole"))
    resumed, whole = (load_file(f"{run}/model/adapter/adapter_model.safetensors") for run in ("images", "whole"))
    assert max((resumed[name] - whole[name]).abs().max() for name in whole) < 2e-3  # a tenth of one step
    (found,) = strop.evaluate(settings("images", "eval.traces=images", "output_dir=again")).values()
    assert (found["errors"], found["reward"]) == (0, pytest.approx(found["reward_before"]))


def test_a_supervised_run_resumes_as_if_it_had_not_stopped(release):
    before = lines(Path("sft/metrics.jsonl"))
    assert strop.sft(settings("sft", "steps=5")).metrics[:-2] == before
    strop.sft(settings("sft", "steps=5", "output_dir=whole"))
    resumed, whole = (load_file(f"{run}/model/model.safetensors") for run in ("sft", "whole"))
    assert max((resumed[name] - whole[name]).abs().max() for name in whole) < 2e-3  # a tenth of one step


def test_an_evaluation_resumes_and_keeps_its_rollouts(release, monkeypatch):
    before = json.loads(Path("eval/results.json").read_text())["letters"]
    with monkeypatch.context() as patch:
        patch.setattr("strop.inference.engine.engine.Engine.__init__", None)  # nothing may be sampled again
        assert strop.evaluate(settings("eval"))["letters"]["reward"] == pytest.approx(before["reward"])
    assert strop.evaluate(settings("eval", "eval.samples=3"))["letters"]["rollouts"] == 6


@pytest.mark.parametrize("run", ["rl", "eval"])
def test_traces_are_scored_again_to_the_same_rewards(release, run):
    found = strop.evaluate(settings(run, f"eval.traces={run}", "output_dir=again"))["letters"]
    old, new = (sorted(traces(Path(folder), "*.jsonl"), key=place) for folder in (run, "again"))
    assert [trace["rewards"] for trace in new] == [trace["rewards"] for trace in old]
    assert (found["errors"], found["rollouts"]) == (0, len(old))
    assert found["reward"] == pytest.approx(found["reward_before"])
    assert found["reward"] > 0


def test_traces_can_be_trained_on(release):
    overrides = ["data.path=rl", "data.examples_per_step=18", "eval.every=0", "steps=1", "output_dir=copy"]
    sampled = sum(sum(node["sampled_mask"]) for trace in traces(Path("rl")) for node in trace["nodes"])
    assert strop.sft(settings("sft", *overrides)).metrics[-1]["tokens/trained"] == sampled


def test_the_viewer_opens_every_directory(release, monkeypatch):
    monkeypatch.setattr("strop.viewer.app.PAGE_WAIT_SECONDS", 60)
    with TestClient(create_app(Runs(["rl", "sft", "eval"])), base_url="http://localhost") as client:

        def get(route, **query):
            return client.get(f"/api/{route}", params=query).raise_for_status().json()

        assert {run["name"]: run["command"] for run in get("runs")} == {"rl": "rl", "sft": "sft", "eval": "eval"}
        for run in ("rl", "sft"):
            losses = [[row["step"], row["loss"]] for row in lines(Path(run, "metrics.jsonl"))[1:]]
            assert get("run", run=run)["curves"]["loss"] == losses
        for run in ("rl", "eval"):
            page = get("rollouts", run=run)
            assert page["total"] == len(traces(Path(run), "*.jsonl"))
            first = page["rows"][0]
            assert "Task " in json.dumps(get("trace", run=run, file=first["file"], line=first["line"]))
