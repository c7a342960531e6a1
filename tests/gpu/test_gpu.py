"""Every oracle here is `transformers` in float32 on the CPU."""

import asyncio

import numpy as np
import pytest
import torch

import strop
from strop.core.sampler import SamplingParams
from strop.inference.engine.engine import Engine
from strop.inference.settings import InferenceSettings
from strop.model import recurrence
from strop.model.attention import TreeAttention
from strop.model.kernels import grouped
from strop.model.loading import load_model, load_tokenizer
from strop.model.model import hf_name
from strop.trainer.gradient import Gradient
from strop.trainer.optimizer import Optimizer
from strop.trainer.settings import OptimizerSettings, TrainerSettings
from strop.trainer.trainer import Trainer
from tests.commands.test_images import check_last_replies, image_run
from tests.runs import lines, small_run, traces
from tests.tiny import VOCABULARY, reference, reference_logprobs, relative_error
from tests.tiny_vision import FAMILIES, Reference
from tests.trainer.test_trainer import forest, policy_gradient, reference_backward, step
from tests.trainer.two_ranks import assert_same_state, case_settings, distance, saved, train_all

pytestmark = pytest.mark.gpu
EXACT, ROUNDED = (torch.float32, 1e-3), (torch.bfloat16, 0.15)
models = pytest.mark.parametrize(
    ("architecture", "dtype", "tolerance"),
    [(name, *EXACT) for name in ("llama", "qwen2", "qwen3-moe", "qwen3.5-moe", "gemma2", "bloom")]
    + [(name, *ROUNDED) for name in ("llama3-rope", "gemma2")],
)


@models
@torch.no_grad()
def test_logits_match_transformers(tiny, device, architecture, dtype, tolerance):
    model, positions = load_model(tiny(architecture), device, dtype), np.arange(150)
    tokens = torch.as_tensor(positions * 7 % VOCABULARY)
    hidden = model(tokens.to(device), torch.as_tensor(positions, device=device), TreeAttention(positions, device))
    assert relative_error(model.logits(hidden).cpu(), reference(tiny(architecture))(tokens[None]).logits[0]) < tolerance


def test_the_grouped_matmul_passes_its_self_test(device):
    assert grouped._passes_self_test(device, torch.bfloat16)


def test_flash_linear_attention_passes_its_self_test(device):
    pytest.importorskip("fla")
    assert recurrence._fla_passes_self_test(device, torch.bfloat16, 16, 128, 128)


@models
def test_gradients_match_transformers(tiny, device, architecture, dtype, tolerance):
    model, oracle = load_model(tiny(architecture), device), reference(tiny(architecture))
    optimizer = Optimizer(model, dtype, OptimizerSettings(max_grad_norm=0))
    settings = TrainerSettings(tokens_per_microbatch=170, recompute=True)
    step(Trainer(Gradient(model, policy_gradient), optimizer, settings), forest(), lr=1e-3)
    reference_backward(oracle, forest())
    for name, master in optimizer.masters.items():
        expected = oracle.get_parameter(hf_name(name))
        assert relative_error(master.grad.cpu(), expected.grad) < tolerance, name
        assert not torch.equal(master.detach().cpu(), expected), name


@models
def test_the_engines_logprobs_match_transformers(tiny, device, architecture, dtype, tolerance):
    folder, prompts = tiny(architecture), [list(range(10, end)) for end in (12, 50, 50, 200)]
    engine = Engine(load_model(folder, device, dtype), load_tokenizer(folder), InferenceSettings(tokens_per_pass=160))

    async def sample():
        params = [SamplingParams(8, temperature=0.8, seed=seed) for seed in range(len(prompts))]
        return await asyncio.gather(*map(engine.sample, prompts, params))

    oracle = reference(folder)
    for prompt, completion in zip(prompts, asyncio.run(sample()), strict=True):
        expected = reference_logprobs(oracle, prompt + completion.token_ids, 0.8)[len(prompt) - 1 :]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_with_images_matches_transformers(tiny_vision, device, tmp_path, family):
    result = strop.rl(image_run(tmp_path, tiny_vision(family), device=device.type, steps=1))
    assert result.metrics[1]["grad_norm"] > 0 and result.metrics[1]["mismatch_kl"] < 1e-5
    check_last_replies(traces(result.output_dir), Reference(tiny_vision(family)), tolerance=1e-2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_short_run_trains_and_resumes(tiny, device, tmp_path, dtype):
    for steps in (2, 4):
        run = strop.rl(small_run(tmp_path, tiny(), device=device.type, dtype=dtype, steps=steps)).output_dir
    tokens = lines(run / "metrics.jsonl")[1:]
    assert [row["step"] for row in tokens] == [1, 2, 3, 4]
    assert all(row["grad_norm"] > 0 and row["mismatch_kl"] < 0.01 for row in tokens)
    assert not torch.equal(reference(run / "model").lm_head.weight, reference(tiny()).lm_head.weight)


def test_two_ranks_take_the_steps_of_one(tiny, device, tmp_path):
    if device.type != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two CUDA GPUs")
    cases = {
        "ours": case_settings(tiny(), device.type),
        "hf_model": case_settings(tiny("gemma2"), device.type, recompute=True),
        "bfloat16": case_settings(tiny(), device.type, "bfloat16"),
    }
    train_all(cases, tmp_path)
    for case in ("ours", "hf_model"):
        for ranks in ("two", "one-two", "two-one"):
            assert_same_state(tmp_path / case / ranks / "4", tmp_path / case / "one" / "4", tolerance=1e-4)
    assert distance(*(saved(tmp_path / "bfloat16" / ranks / "1", "exp_avg") for ranks in ("two", "one"))) < 0.05
