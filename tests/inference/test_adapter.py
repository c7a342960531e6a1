"""Adapters on our engine and server. test_contract.py has them across processes, and on vLLM."""

import asyncio
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import strop
from strop.core.sampler import SamplingParams, Weights
from strop.inference.engine.engine import Engine
from strop.inference.settings import InferenceSettings
from strop.model import lora
from strop.model.attention import TreeAttention
from strop.model.loading import load_model, load_tokenizer
from strop.model.lora import without_adapter
from strop.model.settings import LoraSettings
from strop.weight_sync.adapter import read_adapter
from tests.inference.adapters import assert_adapter_was_sampled, save_adapter
from tests.runs import small_run
from tests.server.served import served
from tests.server.test_weights import assert_serves, reload
from tests.tiny import reference, reference_logprobs
from tests.trainer.roles import role_settings, serving

CPU, PROMPT = torch.device("cpu"), list(range(10, 30))


def load(http, folder):
    return http.post("/v1/load_lora_adapter", json={"lora_name": "mine", "lora_path": str(folder)})


@pytest.mark.parametrize("architecture", ["llama", "mixtral", "gpt2", "bloom"])
def test_each_adapter_is_put_on_the_untouched_base(tiny, tmp_path, architecture):
    folder = tiny(architecture)
    engine = Engine(load_model(folder, CPU), load_tokenizer(folder), InferenceSettings())

    async def scenario():
        for seed in (1, 2):
            adapter, merged = save_adapter(folder, tmp_path / str(seed), seed)
            tensors, scale = read_adapter(str(adapter), engine.model)
            await engine.update(Weights(seed, tensors, lora_scale=scale))
            reply = await engine.sample(PROMPT, SamplingParams(4, seed=0))
            expected = reference_logprobs(reference(merged), PROMPT + reply.token_ids)[len(PROMPT) - 1 :]
            assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        await engine.update(Weights(3, lora_scale=0))

    asyncio.run(scenario())
    torch.testing.assert_close(engine.model.state_dict(), load_model(folder, CPU).state_dict(), rtol=0, atol=0)


@torch.no_grad()
def test_in_bfloat16_the_engines_model_is_the_trainers_to_the_bit(tiny):
    lora.attach(trained := load_model(tiny(), CPU), LoraSettings(rank=4))
    trained.cast(torch.bfloat16)
    engine = Engine(without_adapter(trained), load_tokenizer(tiny()), InferenceSettings())
    adapter = {name: each.normal_(0, 0.01) for name, each in trained.named_parameters() if lora.is_adapter(name)}

    def hidden(model):
        positions = torch.arange(len(PROMPT))
        return model(torch.tensor(PROMPT), positions, TreeAttention(positions.numpy(), CPU))

    for version in (1, 2):
        asyncio.run(engine.update(Weights(version, adapter, lora_scale=8.0)))
    assert torch.equal(expected := hidden(trained), hidden(engine.model))
    for tensor in adapter.values():  # the trainer moves on while the engine samples
        tensor.mul_(2)
    assert torch.equal(expected, hidden(engine.model)) and not torch.equal(expected, hidden(trained))
    assert all(
        each.data_ptr() == trained.get_parameter(name).data_ptr() for name, each in engine.model.named_parameters()
    )


def test_the_server_loads_and_unloads_an_adapter_and_a_bad_one_changes_nothing(tiny, tmp_path):
    good, merged = save_adapter(tiny(), tmp_path / "good", 1)
    bad, _ = save_adapter(tiny(), tmp_path / "bad", 2)
    config, tensors = (
        json.loads((bad / "adapter_config.json").read_text()),
        load_file(good / "adapter_model.safetensors"),
    )
    name = max(tensors)
    flaws = [
        ({"use_dora": True}, tensors, "use_dora"),
        ({"r": 0}, tensors, 'a positive "r"'),
        ({"lora_alpha": float("nan")}, tensors, "lora_alpha"),
        ({"r": 8}, tensors, "the shape"),
        ({}, tensors | {name: tensors[name] * torch.inf}, "finite"),
        ({}, {key: tensors[key] for key in tensors.keys() - {name}}, name.removeprefix("base_model.model.model.")),
        ({}, tensors | {"base_model.model.lm_head.weight": torch.ones(1)}, "lm_head"),
        ({}, {}, "adapts no layer"),
    ]
    with served(tiny()) as http:
        load(http, good).raise_for_status()
        for changes, stored, reason in flaws:
            (bad / "adapter_config.json").write_text(json.dumps(config | changes))
            save_file(stored, bad / "adapter_model.safetensors")
            assert reason in load(http, bad).json()["error"]["message"]
        assert load(http, tmp_path / "absent").status_code == 400
        assert [card["id"] for card in http.get("/v1/models").json()["data"]] == [str(tiny()), "mine"]
        assert_serves(http, reference(merged))
        assert [http.post("/v1/unload_lora_adapter", json={"lora_name": "mine"}).status_code for _ in "12"] == [
            200,
            404,
        ]
        assert_serves(http, reference(tiny()))
        load(http, good).raise_for_status()
        reload(http, tiny()).raise_for_status()
        assert_serves(http, reference(tiny()))


def test_a_run_in_one_process_samples_from_its_adapter(tiny, tmp_path):
    strop.rl(small_run(tmp_path, tiny(), lora={"rank": 4}))
    assert_adapter_was_sampled(tmp_path / "run")


@pytest.mark.integration
def test_an_embedded_engine_gets_the_adapter_of_a_trainer_elsewhere(tiny, tmp_path):
    settings = role_settings(tmp_path, tiny()) | small_run(tmp_path, tiny(), lora={"rank": 4})

    async def scenario():
        async with serving(settings):
            await asyncio.to_thread(strop.rl, settings)

    asyncio.run(scenario())
    assert_adapter_was_sampled(tmp_path / "run")
