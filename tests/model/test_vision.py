"""Images through the template, the engine and the trainer, against `transformers`."""

import asyncio
from dataclasses import replace
from functools import partial

import pytest
import torch

from strop.chat.template import Template
from strop.commands.build import build_trainer, load_engine, load_template
from strop.core.batch import Batch
from strop.core.errors import UsageError
from strop.core.message import with_data_urls
from strop.core.sampler import SamplingParams
from strop.model.files import short_name
from strop.model.loading import load_tokenizer
from strop.model.model import hf_name
from strop.trainer.packing import pack
from tests.tiny import relative_error, sample_of
from tests.tiny_vision import FAMILIES, Reference, asking, noise
from tests.trainer.test_objectives import config_for

A, B, TALL = noise(0), noise(1), noise(2, (24, 56))
OPENING = "A long opening that all of these prompts share. " * 2
CONVERSATIONS = [
    [asking(OPENING, A, "How many?")],
    [asking(OPENING, B, "How many?")],
    [asking(OPENING, A, "and", TALL, A, "Which?")],
    [asking(TALL, "Look."), asking("Fine.", role="assistant"), asking("Now this:", B)],
]
each_family = pytest.mark.parametrize("family", FAMILIES)
longer = partial(pytest.param, marks=pytest.mark.integration)


def prompt_of(template, messages):
    messages = list(map(with_data_urls, messages))
    token_ids = template.prompt_ids(messages)
    return token_ids, template.image_spans(messages, token_ids)


def pixels(spans):
    return [span.image.pixels() for span in spans]


def forest(template):
    samples = [sample_of(template.prompt_ids([asking(OPENING, "No image.")]), [40, 41, 42], 0.7)]
    for number, messages in enumerate(CONVERSATIONS):
        token_ids, spans = prompt_of(template, messages)
        for reply, advantage in (([30, 31, 32, 33], 1 + number), ([30, 50, 51], -0.5), (range(60, 120), 0.3)):
            samples.append(replace(sample_of(token_ids, list(reply), advantage), images=spans))
    return Batch(samples, normaliser=10.0)


def plain_loss(tokens):
    return -tokens.logprobs * tokens.advantages


def trainer_config(folder, **changes):
    return config_for(folder, objective={"loss": f"{__file__}:plain_loss"}, **changes)


@each_family
def test_a_prompt_has_the_tokens_that_the_processor_gives_it(tiny_vision, family):
    template, oracle = load_template(config_for(tiny_vision(family))), Reference(tiny_vision(family))
    for messages in CONVERSATIONS:
        assert prompt_of(template, messages)[0] == oracle.prompt_ids(messages)


@each_family
@pytest.mark.parametrize("trainer", [{}, longer({"tokens_per_microbatch": 330}), longer({"recompute": True})], ids=str)
def test_logprobs_and_gradients_of_a_tree_are_those_of_transformers(tiny_vision, family, trainer):
    config, oracle = trainer_config(tiny_vision(family), trainer=trainer), Reference(tiny_vision(family))
    trainer, batch = build_trainer(config), forest(load_template(config))
    output = asyncio.run(trainer.forward_backward(batch))

    for sample, found in zip(batch.samples, output.logprobs, strict=True):
        expected = oracle.logprobs(sample.token_ids, pixels(sample.images))[sample.trained - 1]
        assert (torch.from_numpy(found["policy"]) - expected).abs().max() < 1e-4
        (-(expected * torch.from_numpy(sample.advantages)).sum() / batch.normaliser).backward()
    gradients = {short_name(name): each.grad for name, each in oracle.model.named_parameters()}
    for name, master in trainer.optimizer.masters.items():
        assert relative_error(master.grad, gradients[short_name(hf_name(name))]) < 1e-4, name
    assert trainer.model.vision.encoded == 3
    assert output.sums["tokens/computed"] < sum(len(each.token_ids) for each in batch.samples) * 2 / 3


@each_family
@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("inference", [{}, longer({"tokens_per_pass": 7}), longer({"cache_gib": 5e-4})], ids=str)
def test_sampled_logprobs_are_those_of_transformers(tiny_vision, request, family, kernels, inference):
    if not kernels:
        request.getfixturevalue("no_kernels")
    config, oracle = config_for(tiny_vision(family), inference=inference), Reference(tiny_vision(family))
    template = load_template(config)
    engine, prompts = load_engine(config, template.tokenizer), [prompt_of(template, each) for each in CONVERSATIONS]

    async def sample():
        params = SamplingParams(6, ignore_eos=True)
        requests = [(ids, replace(params, seed=seed, images=spans)) for ids, spans in prompts for seed in (3, 4)]
        return zip(requests, await asyncio.gather(*(engine.sample(*each) for each in requests)), strict=True)

    for (token_ids, params), reply in asyncio.run(sample()):
        with torch.no_grad():
            expected = oracle.logprobs(token_ids + reply.token_ids, pixels(params.images))[-6:]
        assert (torch.tensor(reply.logprobs) - expected).abs().max() < 1e-4
    assert engine.model.vision.encoded == 3


@each_family
def test_what_follows_different_images_is_never_shared(tiny_vision, family):
    config = config_for(tiny_vision(family))
    template = load_template(config)
    (token_ids, first), (same_ids, second) = (prompt_of(template, each) for each in CONVERSATIONS[:2])
    assert token_ids == same_ids
    distinct = 2 * len(token_ids) - first[0].start

    samples = [replace(sample_of(token_ids, [9]), images=spans) for spans in (first, second, first)]
    assert [len(each.tokens) for each in pack(samples, 10_000)] == [distinct]

    engine = load_engine(config, template.tokenizer)

    async def sample():
        for spans in (first, second, first):
            await engine.sample(token_ids, SamplingParams(1, images=spans))

    asyncio.run(sample())
    assert len(engine.scheduler.tree._edges) == distinct


def test_the_feature_cache_is_bounded(tiny_vision, monkeypatch):
    monkeypatch.setattr("strop.model.vision.FEATURE_CACHE_BYTES", 2 * 16 * 64 * 4)
    config = config_for(tiny_vision("gemma3"))
    template = load_template(config)
    vision = load_engine(config, template.tokenizer).model.vision
    a, b, c = (span.image for span in prompt_of(template, [asking(A, B, TALL)])[1])
    for image, runs in ((a, 1), (b, 2), (a, 2), (c, 3), (a, 3), (b, 4)):
        vision.features(image)
        assert vision.encoded == runs


def test_processor_kwargs_reach_the_template_and_the_tower(tiny_vision):
    options = {"do_image_splitting": False}
    config, oracle = config_for(tiny_vision(), processor_kwargs=options), Reference(tiny_vision(), **options)
    template = load_template(config)
    token_ids, spans = prompt_of(template, CONVERSATIONS[0])
    assert token_ids == oracle.prompt_ids(CONVERSATIONS[0])
    assert token_ids.count(1) == 16
    params = SamplingParams(1, images=spans)
    reply = asyncio.run(load_engine(config, template.tokenizer).sample(token_ids, params))
    assert reply.logprobs[0] == pytest.approx(oracle.logprobs(token_ids + reply.token_ids, [A])[-1].item(), abs=1e-4)

    with pytest.raises(UsageError, match="same model and processor_kwargs"):
        asyncio.run(load_engine(config_for(tiny_vision()), template.tokenizer).sample(token_ids, params))
    misspelt = config_for(tiny_vision(), processor_kwargs={"do_image_spliting": False})
    with pytest.raises(UsageError, match=r'^processor_kwargs.*Did you mean "do_image_splitting"'):
        prompt_of(load_template(misspelt), CONVERSATIONS[0])


@each_family
def test_text_that_spells_a_placeholder_stays_text(tiny_vision, family):
    template = load_template(config_for(tiny_vision(family)))
    marker = template.processor.marker
    token_ids, spans = prompt_of(template, [asking(f"{marker} and {FAMILIES[family][1][1]}", A)])
    assert token_ids.count(1) == template.processor.placeholders(A.size).count
    assert len(spans) == 1


def test_a_model_without_a_tower_refuses_images(tiny):
    with pytest.raises(UsageError, match="can give this model only text"):
        prompt_of(Template(load_tokenizer(tiny())), CONVERSATIONS[0])
