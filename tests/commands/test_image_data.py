"""`sft`, `check`, `eval` and `rl` on files with images."""

import math
import shutil

import pytest
import torch

import strop
from strop.commands.check.command import check_run
from strop.core.errors import UsageError
from tests.commands.test_sft import one_step_on_all, settings, talk, write
from tests.runs import small_run, traces
from tests.tiny_vision import FAMILIES, Reference, asking, noise

pytestmark = pytest.mark.integration

PICTURES = [noise(0), noise(1), noise(2, (24, 56))]
REWARD = """
def brightness(completions, image, images, **kwargs):
    assert [each[:1] for each in images] == [[one] if one else [] for one in image]
    return [len(text) % 2 + (one.getpixel((0, 0))[0] if one else 0) * 10 for text, one in zip(completions, image)]
"""


@pytest.fixture
def folder(tmp_path):
    for number, picture in enumerate(PICTURES):
        picture.save(tmp_path / f"{number}.png")
    return tmp_path


def reply_logprobs(reference, messages):
    """By `transformers` alone, with each reply after its own prompt."""
    tokenizer, parts = reference.processor.tokenizer, []
    for place in range(1, len(messages), 2):
        history = [asking(each, role="assistant") if isinstance(each, str) else each for each in messages[:place]]
        space = " " * (reference.model.config.model_type == "idefics3")  # its template writes "Assistant: "
        reply = [*tokenizer.encode(space + messages[place], add_special_tokens=False), tokenizer.eos_token_id]
        images = [part["image"] for each in history for part in each["content"] if "image" in part]
        with torch.no_grad():
            parts.append(reference.logprobs(reference.prompt_ids(history) + reply, images)[-len(reply) :])
    return torch.cat(parts)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_with_images_in_several_turns_is_that_of_transformers(folder, tiny_vision, family):
    rows = [
        {"messages": talk("What?", "a"), "image": "0.png"},
        {"messages": talk("What?", "a"), "image": "1.png"},
        {
            "messages": talk("A<image>", "b", "<image>\nB", "c", "C", "d", "<image>"),
            "images": ["0.png", "2.png", "1.png"],
        },
    ]
    one, other, tall = PICTURES
    talks = [[asking(one, "What?"), "a"], [asking(other, "What?"), "a"]]
    talks.append([asking("A", one), "b", asking(tall, "B"), "c", asking("C"), "d"])
    reference = Reference(tiny_vision(family))
    expected = -torch.cat([reply_logprobs(reference, messages) for messages in talks]).mean()
    assert one_step_on_all(folder, tiny_vision(family), rows)["loss"] == pytest.approx(float(expected), abs=1e-4)


def test_dpo_learns_opposite_preferences_from_two_images_and_notices_a_changed_one(folder, tiny_vision):
    rows = [{"prompt": "Q", "chosen": a, "rejected": b, "image": f"{n}.png"} for n, (a, b) in enumerate(["xy", "yx"])]
    config = settings(folder, tiny_vision("idefics3"), rows, steps=8, eval={"every": 0})
    first, *_, last = strop.sft(config).metrics
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert last["accuracy"] == 1 and last["loss"] < 0.68  # without the images, the two pairs would cancel
    noise(9).save(folder / "1.png")
    with pytest.raises(UsageError, match="other examples"):
        strop.sft(config | {"steps": 9})


def image_run(folder, model, images=("0.png", "1.png", None), **changes):
    (folder / "mine.py").write_text(REWARD)
    path = write(folder / "tasks.jsonl", [{"prompt": "What?", "image": image} for image in images])
    env = {"name": "dataset", "path": path, "eval_count": 0, "rewards": {f"{folder / 'mine.py'}:brightness": 1}}
    rollout = {"groups_per_step": 3, "group_size": 2, "max_tokens": 3}
    return small_run(folder, model, env=[env], steps=1, eval={"every": 0}, rollout=rollout) | changes


def test_rewards_get_the_images_and_sft_trains_on_the_stored_traces(folder, tiny_vision):
    model = tiny_vision("idefics3")
    strop.rl(image_run(folder, model))
    stored = traces(folder / "run")
    assert {trace["reward"] // 10 for trace in stored} == {0, *(each.getpixel((0, 0))[0] for each in PICTURES[:2])}

    def loss(name, **changes):
        data = {"path": str(folder / "run"), "examples_per_step": 99}
        return strop.sft(settings(folder / name, model, [], data, steps=1, eval={"every": 0}, **changes)).metrics[0]

    nodes = [node for trace in stored for node in trace["nodes"]]
    sampled = [
        value for node in nodes for value, is_own in zip(node["logprobs"], node["sampled_mask"], strict=True) if is_own
    ]
    same = loss("same")
    assert same["loss"] == pytest.approx(-sum(sampled) / len(sampled), abs=1e-4)
    assert loss("unsplit", processor_kwargs={"do_image_splitting": False})["tokens/read"] < same["tokens/read"]
    shutil.rmtree(folder / "run" / "images")
    with pytest.raises(UsageError, match=r"jsonl, row \d: the trace's image \w+ is missing"):
        loss("lost")


def test_check_counts_image_tokens_and_tells_prompts_apart_by_their_images(folder, tiny_vision, monkeypatch):
    monkeypatch.setattr("strop.commands.check.model.ENOUGH_GROUPS", 2)
    model = tiny_vision("qwen3_vl")
    report = str(check_run(image_run(folder, model, ["0.png", "1.png", "2.png", "./1.png"])))
    assert "1 duplicate prompt: tasks.jsonl, row 4 ('What?') repeats tasks.jsonl, row 2" in report
    assert f"The longest has {len(Reference(model).prompt_ids([asking(PICTURES[2], 'What?')]))} tokens" in report
    assert "Mean reward" in report and "(errors)" not in report


@pytest.mark.parametrize("command", [check_run, strop.rl, strop.evaluate])
def test_a_text_model_is_refused_before_any_rollout(folder, tiny, command):
    config = image_run(folder, tiny(), ["0.png", "1.png"])
    config["env"][0]["eval_count"] = 1
    with pytest.raises(
        UsageError, match=r"tasks.jsonl, row \d: the prompt has an image, and strop can give .* only text"
    ):
        command(config)
