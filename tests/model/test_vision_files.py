"""Vision models' files: their processors, exports, adapters and checkpoints."""

import asyncio
import json
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file

from strop.commands.build import build_trainer, load_template
from strop.core.batch import Batch
from strop.model.loading import load_model
from tests.model.test_loading import stored
from tests.model.test_models import CPU, TOKENS, logits_of
from tests.model.test_vision import CONVERSATIONS, pixels, prompt_of, trainer_config
from tests.tiny import relative_error, sample_of
from tests.tiny_vision import Reference, save_tiny_vision

MESSAGES = CONVERSATIONS[2]


def batch_for(config):
    token_ids, spans = prompt_of(load_template(config), MESSAGES)
    return Batch([replace(sample_of(token_ids, [30, 31, 32], 1.0), images=spans)], 1.0)


def assert_same_logprobs(trainer, batch, oracle):
    (sample,), (found,) = batch.samples, asyncio.run(trainer.forward_backward(batch, backward=False)).logprobs
    expected = oracle.logprobs(sample.token_ids, pixels(sample.images))[sample.trained - 1]
    assert (torch.from_numpy(found["policy"]) - expected).abs().max() < 1e-4


def test_smolvlm2_takes_images_without_the_package_that_its_videos_need(tmp_path, monkeypatch):
    with monkeypatch.context() as installed:
        installed.setattr("transformers.models.smolvlm.processing_smolvlm.num2words", str)
        oracle = Reference(save_tiny_vision(tmp_path, "smolvlm"))
    monkeypatch.setattr("transformers.models.smolvlm.processing_smolvlm.num2words", None)
    config = trainer_config(tmp_path)
    batch = batch_for(config)
    text = oracle.processor.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    expected = oracle.processor(text=[text], images=[pixels(batch.samples[0].images)], **oracle.options)
    assert batch.samples[0].token_ids[:-3].tolist() == expected["input_ids"][0].tolist()
    assert_same_logprobs(build_trainer(config), batch, oracle)


@pytest.mark.integration
@pytest.mark.parametrize(("family", "rank"), [("idefics3", 4), ("qwen3_vl", 4), ("gemma3", 4), ("qwen3_5", 0)])
def test_transformers_and_peft_give_images_to_an_export(tiny_vision, tmp_path, family, rank):
    config = trainer_config(tiny_vision(family), lora={"rank": rank})
    trainer, batch = build_trainer(config), batch_for(config)
    asyncio.run(trainer.forward_backward(batch))
    assert asyncio.run(trainer.optim_step(1e-2)) > 0
    asyncio.run(trainer.export(str(tmp_path)))

    assert stored(tmp_path).keys() == stored(tiny_vision(family)).keys()
    assert_same_logprobs(trainer, batch, Reference(tmp_path))
    if rank:
        adapted = Reference(tiny_vision(family))
        adapted.model = PeftModel.from_pretrained(adapted.model, tmp_path / "adapter").merge_and_unload()
        assert_same_logprobs(trainer, batch, adapted)


def test_a_checkpoint_that_holds_a_tower_loads_as_a_model(tiny_vision, tmp_path):
    """Release 0.1.0 saved every parameter of Gemma 3."""
    trained = Reference(tiny_vision("gemma3")).model.requires_grad_(False)
    trained.model.language_model.norm.weight += 1
    save_file({f"weight/wrapped.{k}": v for k, v in trained.named_parameters()}, tmp_path / "trainer.safetensors")
    base = {"names": [str(tiny_vision("gemma3"))], "lora": None, "digest": None, "stop_id": None}
    (tmp_path / "state.json").write_text(json.dumps({"files": ["trainer.safetensors"], "model": base}))
    with torch.no_grad():
        assert relative_error(logits_of(load_model(tmp_path, CPU)), trained(TOKENS[None]).logits[0]) < 1e-4
