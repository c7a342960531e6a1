"""Decoding by graphs against plain PyTorch. Without a GPU, a recording of the operations stands in for a graph."""

import asyncio
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from strop.chat.template import Template
from strop.core.errors import RunError
from strop.core.message import with_data_urls
from strop.core.sampler import SamplingParams, Weights
from strop.inference.engine import cuda_graphs, slot_table
from strop.inference.engine.engine import Engine
from strop.inference.engine.model_runner import BatchedModelRunner
from strop.inference.engine.scheduler import ScheduledBatch
from strop.inference.engine.sequence import Sequence
from strop.inference.settings import InferenceSettings
from strop.model.kernels import self_test
from strop.model.loading import load_model, load_processor, load_tokenizer
from strop.model.lora import InferenceAdapter
from tests.gpu.cuda import without_kernels
from tests.tiny import reference, reference_logprobs, relative_error
from tests.tiny_vision import Reference, asking, noise

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(autouse=True)
def no_cpu_decoder(monkeypatch):
    monkeypatch.setattr("strop.inference.engine.model_runner.has_cpu_decoder", lambda model: False)


@pytest.fixture
def captures(cuda, monkeypatch):
    """The number of tokens of each graph that is captured."""
    sizes, capture = [], cuda_graphs._capture

    def counted(*arguments):
        captured = capture(*arguments)
        sizes.append(len(captured[1].logits))
        return captured

    monkeypatch.setattr(cuda_graphs, "_capture", counted)
    return sizes


class Decoding:
    """Gives the same passes to a runner with every fast path and to one with none."""

    def __init__(self, model, monkeypatch):
        self.fast, self._plain = BatchedModelRunner(model, 5000), BatchedModelRunner(model, 5000)
        self._monkeypatch, self._tolerance = monkeypatch, 1e-4 if model.head.dtype is torch.float32 else 0.03
        self._sequences, self.next_slot = [[] for _ in range(9)], 0

    @torch.inference_mode()
    def step(self, tokens, passes=1):
        for _ in range(passes):
            new = list(range(self.next_slot, self.next_slot + tokens))
            self.next_slot += tokens
            spans = []
            for sequence, slot in zip(self._sequences, new, strict=False):
                sequence.append(slot)
                spans.append((1, np.array(sequence)))
            plan = ScheduledBatch([slot * 7 % 250 + 3 for slot in new], spans, ready_indices=list(range(tokens)))
            plan.ready = [Sequence([0], SamplingParams(1), 1, frozenset())] * tokens
            with without_kernels(self._monkeypatch):
                expected = self._plain.logits(plan)
            assert relative_error(self.fast._graphs(plan, np.zeros(tokens)).logits[:tokens], expected) < self._tolerance

    def reset(self):
        self.fast.reset()
        self._plain.reset()
        self._sequences, self.next_slot = [[] for _ in range(9)], 0


def test_a_graph_serves_any_batch_that_fits_and_outlives_the_cache(cuda, tiny, captures, monkeypatch):
    monkeypatch.setattr(slot_table, "MIN_ENTRIES", 1000)
    decoding = Decoding(load_model(tiny(**SMALL), cuda), monkeypatch)
    decoding.step(3)
    decoding.step(2)
    decoding.next_slot = 1024  # the slot that padding has written to so far
    decoding.step(2)
    memory = [weakref.ref(each.untyped_storage()) for each in decoding.fast._cache._layers[0]]
    assert all(each() is not None for each in memory)
    decoding.reset()
    assert all(each() is None for each in memory)
    decoding.step(2, passes=2)
    assert captures == [8]
    decoding.step(9)  # the slot table outgrows its memory
    decoding.step(1)
    assert captures == [8, 16, 8]


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.slow), torch.bfloat16])
def test_weights_and_adapters_change_in_place_until_the_rank_changes(cuda, tiny, captures, monkeypatch, dtype):
    model = load_model(tiny(**SMALL), cuda, dtype)
    decoding, adapter = Decoding(model, monkeypatch), InferenceAdapter(model)

    def apply(rank, sign):
        down, up = self_test.noise(cuda, dtype, (rank, 96), (64, rank))
        name = "model.layers.0.mlp.down_proj"
        adapter.apply({f"{name}.lora_A": down, f"{name}.lora_B": sign * up}, 2.0)
        decoding.step(2)

    apply(2, 1)
    model.model.norm.weight.data.neg_()
    apply(2, -1)
    assert len(captures) == 1
    apply(4, 1)
    adapter.remove()
    decoding.step(2)
    assert len(captures) == (2 if dtype is torch.float32 else 3)  # a merged weight has one shape for any rank


@pytest.mark.parametrize("replay", [lambda: 1 / 0, lambda: None])
def test_after_a_graph_fails_decoding_goes_on_and_no_runner_tries_again(cuda, tiny, monkeypatch, caplog, replay):
    monkeypatch.setattr(cuda_graphs, "_capture", lambda run, *rest: (SimpleNamespace(replay=replay), run(), run()))
    model = load_model(tiny(**SMALL), cuda)
    for _ in range(2):
        Decoding(model, monkeypatch).step(2)
    assert caplog.text.count("failed its self-test") == caplog.text.count("A CUDA graph") == 1
    caplog.clear()


def sample_all(engine, prompts, params):
    async def sample():
        return await asyncio.gather(*map(engine.sample, prompts, params))

    return asyncio.run(sample())


@pytest.mark.parametrize("has_sampling_kernel", [True, False])
def test_seeded_replies_are_those_of_pytorch_before_and_after_an_update(
    cuda, tiny, captures, monkeypatch, has_sampling_kernel
):
    if not has_sampling_kernel:
        monkeypatch.setattr("strop.inference.engine.sampling.has_kernel", lambda device, size: False)
    folder = tiny(**SMALL)
    options = [
        {"temperature": 0.7},
        {"temperature": 0},
        {"top_p": 0.6, "return_kept": True},
        {"top_k": 3},
        {"min_p": 0.5},
        {"frequency_penalty": 2.0},
        {"top_logprobs": 2},
        {"min_tokens": 3, "stop_token_ids": tuple(range(200))},
    ]
    params = [SamplingParams(3, seed=seed, **each) for seed, each in enumerate(options)]

    def replies():
        engine = Engine(load_model(folder, cuda), load_tokenizer(folder), InferenceSettings())
        before = sample_all(engine, [[5]] * 8, params)
        engine.free_cache()
        asyncio.run(engine.update(Weights(1, {name: -each for name, each in engine.model.named_parameters()})))
        return before + sample_all(engine, [[5, 6]] * 8, params)

    with without_kernels(monkeypatch):
        plain = replies()
    for found, expected in zip(replies(), plain, strict=True):
        assert (found.token_ids, found.kept) == (expected.token_ids, expected.kept)
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert list(map(list, found.top_logprobs)) == list(map(list, expected.top_logprobs))
    assert captures == [8]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the interpreter's NumPy
def test_logits_that_are_not_finite_are_an_error(cuda, tiny):
    engine = Engine(load_model(tiny(**SMALL), cuda), load_tokenizer(tiny(**SMALL)), InferenceSettings())
    sample_all(engine, [[5]], [SamplingParams(1)])
    engine.model.head.data[77] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        sample_all(engine, [[6]], [SamplingParams(1)])


@pytest.mark.parametrize("architecture", ["qwen2", pytest.param("qwen3", marks=pytest.mark.slow)])
def test_the_engines_logprobs_match_transformers(cuda, tiny, captures, architecture):
    folder = tiny(architecture, num_attention_heads=2, num_key_value_heads=1)
    prompts = [list(range(10, end)) for end in (12, 19, 19)]
    engine = Engine(load_model(folder, cuda), load_tokenizer(folder), InferenceSettings())
    completions = sample_all(engine, prompts, [SamplingParams(n, seed=n) for n in (3, 4, 5)])
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = reference_logprobs(reference(folder), prompt + completion.token_ids)[len(prompt) - 1 :]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    assert captures == [8]


@pytest.mark.integration
def test_a_graph_decodes_at_the_positions_that_an_image_has_shifted(cuda, tiny_vision, captures):
    folder, image = tiny_vision("qwen3_vl"), noise(0)
    template = Template(load_tokenizer(folder), processor=load_processor(folder))
    messages = [with_data_urls(asking(image, "?"))]
    prompt = template.prompt_ids(messages)
    engine = Engine(load_model(folder, cuda), template.tokenizer, InferenceSettings())
    params = SamplingParams(3, seed=0, ignore_eos=True, images=template.image_spans(messages, prompt))
    reply = asyncio.run(engine.sample(prompt, params))
    assert captures == [8]
    expected = Reference(folder).logprobs(prompt + reply.token_ids, [image])[-3:]
    assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
