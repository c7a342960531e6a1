"""Sampling and scoring with images on a server. vLLM runs when STROP_TEST_VLLM names a Python that has it."""

import os
from contextlib import aclosing

import pytest
import torch

import strop
from strop.chat.template import Template
from strop.core.message import with_data_urls
from strop.core.sampler import SamplingParams
from strop.inference.client.images import VllmImages
from strop.inference.client.teacher import RemoteTeacher
from strop.launch.settings import LaunchSettings
from strop.model.loading import load_processor, load_tokenizer
from tests.inference.remote_sampler import remote_sampler
from tests.runs import lines, small_run
from tests.server.served import metrics, served
from tests.tiny_vision import Reference, asking, noise

PICTURES = [noise(0), noise(1, (24, 24))]
ENV_FILE = """
import numpy as np
import strop
from PIL import Image

def load():
    pixels = np.random.default_rng(0).integers(0, 256, (8, 24, 40, 3), dtype=np.uint8)
    parts = [[{"type": "image", "image": Image.fromarray(each)}, {"type": "text", "text": "Say."}] for each in pixels]
    tasks = [strop.Task([{"role": "user", "content": content}]) for content in parts]
    return strop.Env(tasks, rewards=[lambda trace: sum(map(ord, trace.reply)) % 97 / 97])
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


def prompt_of(template, *content):
    messages = [with_data_urls(asking(*content))]
    token_ids = template.prompt_ids(messages)
    return token_ids, template.image_spans(messages, token_ids)


def template_of(folder):
    return Template(load_tokenizer(folder), processor=load_processor(folder))


@pytest.mark.anyio
@pytest.mark.integration
async def test_servers_sample_and_score_as_transformers_does_and_share_prompts_that_differ_in_images(tiny_vision):
    template, reference = template_of(folder := tiny_vision()), Reference(folder)
    with served(folder) as first, served(folder) as second:
        settings = {"model": str(folder), "inference": {"urls": [first.url, second.url]}}
        teacher = RemoteTeacher(first.url, None, LaunchSettings())
        async with remote_sampler(settings, template.tokenizer) as sampler, aclosing(teacher):
            await teacher.connect(template.tokenizer)
            for picture in (noise(2), noise(3)):
                prompt, spans = prompt_of(template, picture, "What?")
                reply = await sampler.sample(prompt, SamplingParams(max_tokens=4, ignore_eos=True, images=spans))
                expected = reference.logprobs(prompt + reply.token_ids, [picture])
                torch.testing.assert_close(torch.tensor(reply.logprobs), expected[-4:], atol=1e-4, rtol=0)
                scored = await teacher.logprobs(prompt + reply.token_ids, spans)
                torch.testing.assert_close(torch.tensor(scored), expected, atol=1e-4, rtol=0)
        assert metrics(second)["generation_tokens_total"] == 4


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_vllm_is_given_the_prompt_as_the_chat_template_wrote_it(tiny_vision, family):
    template = template_of(tiny_vision(family))
    tokenizer, content = template.tokenizer, (*PICTURES, "\nAnd", PICTURES[0])
    if family == "gemma3":  # as in the real tokenizer, these join an image's newlines to those around it
        tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])
    text = tokenizer.apply_chat_template([asking(*content)], add_generation_prompt=True, tokenize=False)
    found = VllmImages(tokenizer, template.processor).with_markers(*prompt_of(template, *content))
    assert found == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.integration
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("backend", "rank"), [("embedded", 0), ("vllm", 0), ("vllm", 4)])
def test_a_run_in_processes_stays_on_policy_as_the_weights_change(tiny_vision, tmp_path, backend, rank):
    inference = {"backend": backend, "cache_gib": 0.1}
    if backend == "vllm":
        python = os.environ.get("STROP_TEST_VLLM") or pytest.skip("STROP_TEST_VLLM does not name a Python with vLLM")
        inference["vllm"] = {"executable": python}
    (tmp_path / "pictures.py").write_text(ENV_FILE)
    tables = {"inference": inference, "launch": {"mode": "processes"}, "lora": {"rank": rank}}
    tables |= {"env": [{"name": f"{tmp_path / 'pictures.py'}:load"}], "optimizer": {"lr": 0.02}}
    strop.rl(small_run(tmp_path, tiny_vision(), steps=3, processor_kwargs={"do_image_splitting": False}, **tables))
    rows = [row for row in lines(tmp_path / "run" / "metrics.jsonl") if "mismatch_kl" in row]
    assert len(rows) == 3
    assert all(row["mismatch_kl"] < 1e-4 and row["grad_norm"] > 0 and not row["errors"] for row in rows), rows
