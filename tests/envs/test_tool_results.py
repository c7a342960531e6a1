"""Images from tools and in later turns, against the processor and the model of `transformers`."""

import asyncio
import json
from dataclasses import replace

import pytest
import torch
from PIL import Image

from strop import Env, Task, Trace
from strop.chat.chat import Chat
from strop.chat.token_backend import TokenBackend
from strop.commands.build import load_engine, load_template
from strop.core.images import load_image, url_part
from strop.core.message import Message
from strop.core.sampler import SamplingParams
from strop.envs.env import run_rollout
from strop.envs.tool_results import MCPResult
from strop.envs.tools import Toolbox
from tests.chat.scripted import Scripted
from tests.envs.test_tools import call, env_with, play, results
from tests.tiny_vision import Reference, asking, noise
from tests.trainer.test_objectives import config_for

A, B = noise(0), noise(1)
A_PART, B_PART = url_part(load_image(A)), url_part(load_image(B))


def text(value):
    return {"type": "text", "text": value}


def content(value, with_images=True, max_chars=1000):
    async def look():
        return value

    message = Message(role="assistant", tool_calls=[{"id": "1", "function": {"name": "look", "arguments": "{}"}}])
    return asyncio.run(Toolbox([look], 30, max_chars).answer(message, Trace(Task("")), with_images))[0]["content"]


def test_a_result_keeps_its_texts_and_images_in_order(tmp_path):
    B.save(file := tmp_path / "b.png")
    assert content(A) == content(A_PART) == [A_PART]
    assert content(["a", text("b"), A, {"n": 1}, B_PART]) == [text("a\nb"), A_PART, text('{"n": 1}'), B_PART]
    assert content({"ok": True, "screen": A}) == [text('{"ok": true, "screen": "[image]"}'), A_PART]
    assert Message(content=content([{"type": "image", "image": file}])).images == [B]


def test_a_string_never_names_a_file(tmp_path):
    A.save(name := str(tmp_path / "private.png"))
    assert content(name) == name
    parts = [{"type": "image", key: name} for key in ("image", "path", "url")]
    parts += [{"type": "image", "image": {"path": name}}, {"type": "image_url", "image_url": {"url": name}}]
    assert content(parts) == json.dumps(parts)
    assert content([B, *parts]) == [B_PART, text("\n".join(map(json.dumps, parts)))]


def test_the_limit_is_on_all_of_the_text_and_keeps_the_images():
    found = content(["abc", A, "defg", B, "h"], max_chars=5)
    assert found == [text("abc"), A_PART, text("de"), B_PART, text("\n[3 more characters were cut]")]


def test_a_broken_image_is_an_error_that_the_model_reads():
    broken = {"type": "image_url", "image_url": {"url": "data:image/png;base64,Y2F0"}}
    assert content(["A cat:", broken]).startswith("A cat:\nError: The image in a data URL is damaged")
    assert content(Image.new("RGB", (0, 0))).startswith("Error: An image has 0 × 0 pixels")


def test_a_model_without_a_tower_gets_only_text():
    blocks = [text("A cat:"), {"type": "image", "data": A_PART["image_url"]["url"].partition(",")[2]}]
    assert content(MCPResult({"content": blocks})) == [text("A cat:"), A_PART]
    assert content(MCPResult({"content": blocks}), with_images=False) == "A cat:\n[image]"

    def look():
        return [A, B_PART]

    assert results(play(env_with(look), [call("look"), "Done"])) == [json.dumps(["[image]", B_PART])]


def tool_messages(folder, env, reply):
    """What a vision model gets for the calls in this reply."""
    template = load_template(config_for(folder))
    sampler = Scripted(template.tokenizer, [each + template.tokenizer.eos_token for each in (reply, "Done")])
    chat = Chat(env.tasks[0], TokenBackend(sampler, template), SamplingParams(1000, seed=0))
    trace = asyncio.run(run_rollout(env, chat, 60))
    assert trace.error is None
    return [message for message in trace.messages if message.role == "tool"]


class CallsFirst(Scripted):
    """A random model calls no tool, so its first reply is scripted."""

    async def sample(self, prompt_ids, params):
        if self.prompts:
            return await self.engine.sample(prompt_ids, replace(params, max_tokens=4, ignore_eos=True))
        return await super().sample(prompt_ids, params)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_later_replies_see_a_tools_image_and_each_state_of_an_overwritten_file(tiny_vision, tmp_path, family):
    config, oracle = config_for(tiny_vision(family)), Reference(tiny_vision(family))
    template, screen, shown = load_template(config), tmp_path / "screen.png", [A, B, noise(2), noise(3)]
    sampler = CallsFirst(template.tokenizer, [call("zoom") + template.tokenizer.eos_token])
    sampler.engine = load_engine(config, template.tokenizer)

    def zoom():
        B.save(screen)
        return ["Closer:", Image.open(screen)]

    async def rollout(task, chat):
        await chat.say(task.prompt)
        for image in shown[2:]:
            image.save(screen)
            await chat.say([asking("Now:", screen)])

    env = Env([Task([asking(A, "What is it?")])], tools=[zoom], rollout=rollout, rewards=[lambda trace: 1])
    chat = Chat(env.tasks[0], TokenBackend(sampler, template), SamplingParams(100, seed=0))
    trace = asyncio.run(run_rollout(env, chat, 60))

    assert trace.error is None
    assert [image for message in trace.messages for image in message.images] == shown
    (branch,) = trace.branches
    sampled = branch.sampled_mask.nonzero()[0][-12:]
    with torch.no_grad():
        expected = oracle.logprobs(branch.token_ids, shown)[sampled - 1]
    assert (torch.from_numpy(branch.logprobs[sampled]) - expected).abs().max() < 1e-4
