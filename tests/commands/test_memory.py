"""The memory model, against the live bytes of the real trainer on the meta device, which takes CUDA's paths."""

import logging
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

import strop
from benchmarks.gpu.shapes import SHAPES
from strop.commands.build import prompts_have_images
from strop.commands.config import read_file, resolve
from strop.commands.memory import GIB, MemoryModel, Workload, sampler_cache_gib
from strop.core.errors import UsageError
from strop.model import lora
from strop.model.architectures import describe
from strop.model.decoder import Decoder
from strop.model.device import DeviceMemory, compute_now, device_memory
from strop.model.loading import build_model
from strop.model.shape import read_shape, shape_of
from strop.trainer.gradient import token_logprobs
from strop.trainer.optimizer import Optimizer
from strop.trainer.packing import pack
from strop.trainer.trainer import _checkpoint_blocks
from tests.live_bytes import LiveBytes, storages
from tests.runs import lines, small_run
from tests.tiny import sample_of
from tests.tiny_vision import Reference, asking, noise

META, BF16 = torch.device("meta"), torch.bfloat16
H100, RTX_4090 = 79 * GIB, 23 * GIB  # what cards of 80 and 24 GB leave free


@cache
def shape(name):
    return shape_of(SHAPES[name](), {})


def model_for(name, gpu_bytes, tokens, **settings):
    config = resolve({"rollout": {"max_tokens": tokens - 512, "groups_per_step": 1, "group_size": 2}, **settings})[0]
    return MemoryModel(config, shape(name), DeviceMemory("cuda", gpu_bytes, 2), Workload.of(config, shape(name), 512))


def measured_peak(name, memory):
    """Of one backward pass on the longest sequence. Tensors that only give a shape are not counted."""
    config, hf_config = memory.config, SHAPES[name]()
    stored = Decoder(hf_config, describe(hf_config)).state_dict()
    model = build_model(
        hf_config, stored, META, BF16 if config.lora.rank else torch.float32, quantize=config.lora.quantize
    )
    if config.lora.rank:
        lora.attach(model, config.lora)
    optimizer = Optimizer(model, BF16, config.optimizer)
    optimizer.clear()
    if config.trainer.recompute:
        _checkpoint_blocks(model)
    quantized = [layer for layer in model.modules() if hasattr(layer, "quantized")]
    tensors = [*(set(model.parameters()) - {layer.weight for layer in quantized}), *optimizer.state().values()]
    tensors += [each.grad for each in optimizer.masters.values()]
    tensors += [each for layer in quantized for each in (layer.quantized.codes, layer.quantized.scales)]
    (batch,) = pack([sample_of([1] * 512, [2] * (memory.work.longest - 512))], memory.work.longest)
    logprobs = partial(token_logprobs, model, batch, 1.0, chunk_logits=memory.chunk_logits)
    with LiveBytes() as live:
        compute_now(lambda: logprobs()["logprobs"].sum().backward())
    return sum(each.nbytes() for each in storages(tensors)) + live.peak


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "gpu_bytes", "tokens", "settings"),
    [
        ("Qwen3-0.6B", H100, 16_384, {}),
        ("Qwen3-0.6B", RTX_4090, 4096, {"optimizer": {"precision": "bfloat16"}}),
        ("Qwen3-8B", H100, 4096, {"lora": {"rank": 16}}),
        ("Qwen3-8B", H100, 32_768, {"lora": {"rank": 16}}),
        ("Qwen3-8B", RTX_4090, 8192, {"lora": {"rank": 16, "quantize": "nf4"}}),
    ],
)
def test_default_settings_fit_the_gpu_and_the_estimate_is_within_15_percent(name, gpu_bytes, tokens, settings):
    memory = model_for(name, gpu_bytes, tokens, **settings).fitted()
    assert memory.peak < gpu_bytes
    assert memory.config.inference.cache_bytes > tokens * shape(name).cache_bytes(2)
    parts = replace(memory, work=Workload(tokens, tokens, tokens, 0), has_sampler=False).parts()
    estimate, peak = sum(parts.values()) - parts["libraries"], measured_peak(name, memory)
    print(f"{name}, {tokens} tokens: estimated {estimate / GIB:.1f} GiB, measured {peak / GIB:.1f}")
    assert peak < 0.92 * gpu_bytes
    assert estimate == pytest.approx(peak, rel=0.15)


def qwen2(hidden, intermediate, layers, heads):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers}
    return AutoConfig.for_model("qwen2", **sizes, vocab_size=151_936, num_attention_heads=heads, num_key_value_heads=2)


PUBLISHED = {
    "Qwen/Qwen2.5-0.5B-Instruct": lambda: qwen2(896, 4864, 24, 14),
    "Qwen/Qwen2.5-1.5B-Instruct": lambda: qwen2(1536, 8960, 28, 12),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B": lambda: qwen2(1536, 8960, 28, 12),
    "Qwen/Qwen3-4B-Instruct-2507": SHAPES["Qwen3-4B"],
    **{f"Qwen/{name}": config for name, config in SHAPES.items()},
}
EXAMPLES = {path.stem: read_file(path) for path in Path(__file__).parents[2].glob("examples/**/*.toml")}
ON_A_CPU = ("HuggingFaceTB/", "ibm-granite/", "runs/")


@pytest.mark.parametrize(
    "name", sorted(name for name, each in EXAMPLES.items() if not each.get("model", "runs/").startswith(ON_A_CPU))
)
def test_every_gpu_example_fits_cards_of_80_gb(name):
    config = resolve(EXAMPLES[name])[0]
    sizes, gpu = shape_of(PUBLISHED[config.model](), {}), DeviceMemory("cuda", H100, 2)
    work = Workload.of(config, sizes, 2048)
    assert MemoryModel(config, sizes, gpu, work, config.launch.mode == "inline").sized().peak < 0.92 * H100
    assert sampler_cache_gib(sizes, gpu, None, False) * GIB > 8 * work.longest * sizes.cache_bytes(2)


def test_a_large_gpu_gets_a_large_cache_and_large_passes():
    memory = model_for("Qwen3-0.6B", H100, 2048).fitted()
    assert memory.config.inference.cache_gib > 40
    assert memory.config.trainer.tokens_per_microbatch > 8192
    assert memory.chunk_logits // memory.shape.vocabulary > 1024
    assert not memory.config.trainer.recompute


def test_the_optimizer_is_offloaded_only_if_nothing_else_fits():
    assert not model_for("Qwen3-4B", 140 * GIB, 4096).fitted().config.trainer.offload_optimizer
    assert model_for("Qwen3-8B", H100, 4096).fitted().config.trainer.offload_optimizer


def test_settings_that_the_user_gives_are_kept():
    trainer = {"tokens_per_microbatch": 999, "recompute": True, "offload_optimizer": True}
    memory = model_for("Qwen3-0.6B", H100, 2048, trainer=trainer, inference={"cache_gib": 3})
    assert memory.fitted().config == memory.config


def test_a_run_that_cannot_fit_is_refused_with_settings_that_do_fit():
    with pytest.raises(UsageError, match=r'would fit with lora.rank = 16 and lora.quantize = "nf4"'):
        model_for("Qwen3-8B", 15 * GIB, 2048).fitted()
    assert model_for("Qwen3-8B", 15 * GIB, 2048, lora={"rank": 16, "quantize": "nf4"}).fitted().peak < 15 * GIB


def test_a_run_that_fits_only_with_short_replies_gets_a_warning(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("strop"), "propagate", True)
    model_for("Qwen3-8B", H100, 32_768, lora={"rank": 16}, trainer={"recompute": False}).fitted()
    assert "Sequences of 32768 tokens will not fit" in caplog.text
    assert "It would fit with trainer.recompute unset" in caplog.text


def test_the_refusal_comes_before_the_model_is_loaded(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("strop.commands.memory.device_memory", lambda *_: DeviceMemory("cpu", 2**20, 4))
    monkeypatch.delattr("strop.commands.build.load_model")
    with pytest.raises(UsageError, match="needs about"):
        strop.rl(small_run(tmp_path, tiny()))


def test_a_vision_tower_counts_only_if_a_prompt_has_an_image(tiny_vision):
    folder = tiny_vision()
    config, model = resolve({"model": str(folder), "dtype": "float32"})[0], Reference(folder).model.model

    def weights(prompt):
        has_images = prompts_have_images([strop.Env([strop.Task("Hi"), strop.Task(prompt)], rewards=[lambda trace: 0])])
        memory = MemoryModel.of(config, torch.device("cpu"), 8, is_sft=False, has_sampler=True, has_images=has_images)
        return memory.parts()["weights and optimizer"]

    tower = sum(each.nbytes for part in (model.vision_model, model.connector) for each in part.parameters())
    assert weights([asking("What is this?", noise(0))]) - weights([asking("What is this?")]) == tower


def test_a_run_with_little_memory_is_sized_down_and_trains(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("strop.commands.memory.LIBRARY_BYTES", 0)
    size = 16 * read_shape(tiny()).parameters + 3 * 2**20
    monkeypatch.setattr("strop.commands.memory.device_memory", lambda *_: DeviceMemory("cpu", size, 4))
    rollout = {"groups_per_step": 2, "group_size": 4, "max_tokens": 64}
    strop.rl(small_run(tmp_path, tiny(), steps=1, rollout=rollout, eval={"every": 0}))
    assert "trainer.recompute = true" in capsys.readouterr().err
    assert lines(tmp_path / "run/metrics.jsonl")[-1]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")]
)
def test_the_limit_of_a_container_or_a_job_counts(tmp_path, monkeypatch, line, file):
    (tmp_path / file).parent.mkdir(parents=True)
    for name, text in {"own": line, "memory.max": "max", file: "12345"}.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("strop.model.device.CGROUPS", tmp_path)
    monkeypatch.setattr("strop.model.device.OWN_CGROUPS", tmp_path / "own")
    assert device_memory(torch.device("cpu"), BF16).bytes == 12345
