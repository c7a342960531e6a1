"""Whole RL runs on images, checked against `transformers`."""

from itertools import accumulate

import pytest
import torch

import strop
from strop.core.images import digest_of
from strop.model.vision import Vision
from tests.runs import outcome, small_run, traces
from tests.tiny_vision import FAMILIES, Reference, asking, noise

ENV_FILE = """
import numpy as np
from PIL import Image

import strop


def picture(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (24, 40, 3), dtype=np.uint8)
    image = {"type": "image", "image": Image.fromarray(pixels)}
    return {"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}


def load():
    def letters(trace):
        return sum(character.isalpha() and character.isascii() for character in trace.reply) / 8

    async def rollout(task, chat):
        await chat.say(task.prompt)
        await chat.say([picture(task.answer + 10)])

    tasks = [strop.Task([picture(seed)], seed) for seed in range(6)]
    return strop.Env(tasks[2:], eval_tasks=tasks[:2], rewards=[letters], rollout=rollout)
"""
IMAGES = {digest_of(noise(seed)): noise(seed) for seed in range(16)}
APART = {"launch": {"mode": "processes", "env_workers": 1}, "trainer": {"processes": 2}}


def image_run(folder, model, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "pictures.py").write_text(ENV_FILE)
    return small_run(folder, model, **{"env": [{"name": f"{folder / 'pictures.py'}:load"}], "steps": 2, **changes})


def check_last_replies(records, oracle, tolerance=1e-4):
    checked = 0
    for record in records:
        nodes = [record["nodes"][-1]]
        while nodes[0]["parent"] is not None:
            nodes.insert(0, record["nodes"][nodes[0]["parent"]])
        if any(1 in node["token_ids"] for node in nodes if any(node["sampled_mask"])):
            continue  # the model sampled a placeholder token, which `transformers` would take for an image
        contents = (node["message"]["content"] for node in nodes if node["message"]["role"] == "user")
        images = [IMAGES[content[0]["digest"]] for content in contents]
        *_, token_ids = accumulate(node["token_ids"] for node in nodes)
        with torch.no_grad():
            expected = oracle.logprobs(token_ids, images)[-len(nodes[-1]["token_ids"]) :]
        assert nodes[-1]["logprobs"] == pytest.approx(expected.tolist(), abs=tolerance)
        checked += len(images) == 2
    assert checked


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[pytest.mark.integration] * (each != "gemma3")) for each in FAMILIES]
)
def test_a_run_trains_on_images_in_two_turns_and_exports_the_whole_model(tiny_vision, tmp_path, monkeypatch, family):
    encode, encoded = Vision._encode, []
    monkeypatch.setattr(Vision, "_encode", lambda vision, image: encoded.append(image.digest) or encode(vision, image))
    result = strop.rl(image_run(tmp_path, tiny_vision(family), objective={"kl": 0.01}))

    assert all(row["grad_norm"] > 0 and row["mismatch_kl"] < 1e-8 for row in result.metrics[1:])
    assert len(encoded) == len(set(encoded)) == 12  # for the sampler, the trainer and the reference model together
    assert {file.stem for file in (result.output_dir / "images").iterdir()} == set(encoded)
    check_last_replies(traces(result.output_dir, "train-000001.jsonl"), Reference(tiny_vision(family)))
    check_last_replies(traces(result.output_dir, "eval-000002.jsonl"), Reference(result.model_dir))


@pytest.mark.integration
@pytest.mark.parametrize(("family", "rank"), [("idefics3", 0), ("qwen3_vl", 2), ("qwen3_5", 0), ("gemma3", 0)])
def test_a_resumed_run_is_the_same_bit_for_bit(tiny_vision, tmp_path, family, rank):
    config = image_run(tmp_path, tiny_vision(family), steps=4, lora={"rank": rank})
    whole = strop.rl(config | {"output_dir": str(tmp_path / "whole")})
    strop.rl(config, on_step=lambda row: row["step"] == 2)
    assert outcome(strop.rl(config).output_dir) == outcome(whole.output_dir)


@pytest.mark.integration
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_images_reach_a_worker_a_server_and_two_ranks(tiny_vision, tmp_path, family):
    inline = strop.rl(image_run(tmp_path / "inline", tiny_vision(family), steps=1))
    apart = strop.rl(image_run(tmp_path / "apart", tiny_vision(family), steps=1, **APART))
    for key in ("reward", "grad_norm", "loss"):
        assert apart.metrics[1][key] == pytest.approx(inline.metrics[1][key], rel=1e-3, abs=1e-6)
    assert apart.metrics[1]["mismatch_kl"] < 1e-8
    check_last_replies(traces(apart.output_dir, "eval-000001.jsonl"), Reference(apart.model_dir))


def test_a_text_model_trains_on_a_set_with_a_few_images(tiny, tmp_path, capsys):
    tasks = [strop.Task([asking(noise(0), "What?")], source="row 1"), *(strop.Task(f"Task {n}") for n in range(100))]
    env = strop.Env(tasks, rewards=[lambda trace: len(trace.reply)])
    assert strop.rl(small_run(tmp_path, tiny(), env=[env], steps=1)).metrics[-1]["grad_norm"] > 0
    assert "row 1: the prompt has an image" in capsys.readouterr().err
