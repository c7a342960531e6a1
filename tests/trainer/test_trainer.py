import asyncio
import math
import random
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
import torch

from strop.algorithms.objective import Objective
from strop.algorithms.settings import ObjectiveSettings
from strop.core.batch import Batch
from strop.model.export import export
from strop.model.loading import load_model, load_tokenizer
from strop.model.model import hf_name
from strop.orchestrator.loop import Loop, Position, train_step
from strop.trainer.gradient import Gradient, token_logprobs
from strop.trainer.optimizer import Optimizer
from strop.trainer.packing import pack
from strop.trainer.settings import OptimizerSettings, TrainerSettings
from strop.trainer.trainer import Trainer
from tests.tiny import ARCHITECTURES, EOS, VOCABULARY, reference, reference_logprobs, relative_error, sample_of

CPU = torch.device("cpu")


def policy_gradient(tokens):
    return {"loss": -tokens.logprobs * tokens.advantages}


def trainer_for(folder, loss=policy_gradient, dtype=torch.float32, optimizer=None, **settings):
    model = load_model(folder, CPU)
    adamw = Optimizer(model, dtype, OptimizerSettings(**optimizer or {"max_grad_norm": 0}))
    return Trainer(Gradient(model, loss), adamw, TrainerSettings(**settings))


def step(trainer, batch, lr=0.0):
    return asyncio.run(train_step(trainer, batch, lr))


def export_for_sampler(trainer, folder):
    return trainer.send_weights("files", "write", folder=str(folder))


def forest():
    """Two prompts with a common start, and replies that diverge early, late or never."""
    rng = random.Random(0)
    stem, samples = [rng.randrange(VOCABULARY) for _ in range(90)], []
    for prompt in (stem, [*stem[:20], 7, 8]):
        opening = [rng.randrange(VOCABULARY) for _ in range(9)]
        for shared, own in ((0, 40), (3, 35), (9, 0), (9, 0), (9, 20)):
            reply = opening[:shared] + [rng.randrange(VOCABULARY) for _ in range(own)]
            samples.append(sample_of(prompt, reply, rng.uniform(-1, 1)))
    return Batch(samples, normaliser=100.0, temperature=0.8)


def reference_backward(oracle, batch):
    for sample in batch.samples:
        logprobs = reference_logprobs(oracle, sample.token_ids, batch.temperature)[sample.trained - 1]
        (-(logprobs * torch.as_tensor(sample.advantages)).sum() / batch.normaliser).backward()


def assert_gradients_match(trainer, folder, batch, tolerance=1e-4):
    oracle = reference(folder)
    reference_backward(oracle, batch)
    found = {hf_name(name): master.grad for name, master in trainer.optimizer.masters.items()}
    expected = {name: parameter.grad for name, parameter in oracle.named_parameters()}
    assert found.keys() == expected.keys()
    errors = {name: relative_error(found[name], expected[name]) for name in expected}
    assert max(errors.values()) < tolerance, errors


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_tree_packed_gradients_match_transformers_on_separate_sequences(tiny, architecture, recompute):
    trainer = trainer_for(tiny(architecture), recompute=recompute)
    step(trainer, forest())
    assert_gradients_match(trainer, tiny(architecture), forest())


@pytest.mark.parametrize(("architecture", "tokens"), [("llama", 1), ("llama", 170), ("bloom", 170)])
def test_micro_batches_and_chunks_do_not_change_the_gradient(tiny, architecture, tokens, monkeypatch, no_kernels):
    monkeypatch.setattr("strop.trainer.gradient.CHUNK_LOGITS", 7 * VOCABULARY)
    trainer = trainer_for(tiny(architecture), tokens_per_microbatch=tokens)
    step(trainer, forest())
    assert_gradients_match(trainer, tiny(architecture), forest())


@pytest.mark.parametrize("architecture", ["llama3-rope", "gemma2"])
def test_bfloat16_computes_and_float32_keeps_updates_that_it_would_round_away(tiny, architecture):
    trainer = trainer_for(tiny(architecture), dtype=torch.bfloat16, tokens_per_microbatch=170)
    before = {name: master.clone() for name, master in trainer.optimizer.masters.items()}
    step(trainer, forest(), lr=1e-6)
    assert_gradients_match(trainer, tiny(architecture), forest(), tolerance=0.15)
    for name, weight in trainer.weights(1).tensors.items():
        master = trainer.optimizer.masters[name]
        assert 0 < (master - before[name]).abs().max() < 2e-6
        assert torch.equal(weight, master.bfloat16())


def test_steps_match_torch_adamw_with_clipping_and_decay(tiny, tmp_path):
    settings = {"max_grad_norm": 0.1, "weight_decay": 0.5, "eps": 1e-5}
    trainer, oracle = trainer_for(tiny(), optimizer=settings), reference(tiny())
    groups = [{"params": [p], "weight_decay": 0.5 * (p.ndim > 1)} for p in oracle.parameters()]
    adamw = torch.optim.AdamW(groups, lr=1e-3, eps=1e-5)
    for _ in range(3):
        adamw.zero_grad()
        reference_backward(oracle, forest())
        norm = torch.nn.utils.clip_grad_norm_(oracle.parameters(), 0.1)
        adamw.step()
        assert step(trainer, forest(), lr=1e-3)["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        assert norm > 0.1
    export(tmp_path, trainer.model, trainer.optimizer.masters.items())
    torch.testing.assert_close(reference(tmp_path).state_dict(), oracle.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("updates", "saved"), [(0, True), (1, False)])
def test_a_failed_step_is_saved_as_the_step_before_only_if_it_took_no_update(tiny, updates, saved):
    losses = [policy_gradient] * updates
    trainer = trainer_for(tiny(), loss=lambda tokens: losses.pop()(tokens))
    source, logger = AsyncMock(), Mock(checkpoint=AsyncMock())
    source.next_batch.return_value = Batch(forest().samples, 100.0, epochs=2)
    loop = Loop(source, trainer, AsyncMock(), lambda step: 1e-3, logger, Position(0, {}), steps=1, eval_every=0)
    with pytest.raises(IndexError):
        asyncio.run(loop.run())
    assert logger.checkpoint.called == saved


def test_forward_backward_accumulates_until_optim_step_and_returns_logprobs(tiny):
    trainer, batch, oracle = trainer_for(tiny()), forest(), reference(tiny())
    step(trainer, batch)  # its gradient must not be added to
    for samples in (batch.samples[:3], batch.samples[3:]):
        output = asyncio.run(trainer.forward_backward(replace(batch, samples=samples)))
        for sample, found in zip(samples, output.logprobs, strict=True):
            expected = reference_logprobs(oracle, sample.token_ids, batch.temperature)[sample.trained - 1]
            assert found["policy"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert_gradients_match(trainer, tiny(), batch)


def test_a_long_prompt_runs_once_for_its_group(tiny):
    batch = Batch([sample_of([5] * 512, [10 + reply] * 32) for reply in range(8)], 256)
    assert step(trainer_for(tiny()), batch)["tokens/computed"] == 512 + 8 * 31


def test_the_token_mean_spans_micro_batches(tiny):
    batch = Batch([sample_of([5], [6] * 2, 1.0), sample_of([7], [8] * 6, 3.0)], normaliser=8)
    trainer = trainer_for(tiny(), lambda each: {"loss": each.advantages + 0 * each.logprobs}, tokens_per_microbatch=6)
    assert step(trainer, batch)["loss"] == 2.5


def test_a_sampled_end_of_text_is_trained_though_it_is_the_padding_token(tiny):
    assert load_tokenizer(tiny()).pad_token_id == EOS
    batch = Batch([sample_of([5, EOS, 6], [EOS]), sample_of([5, EOS, 6], [7, 8, 9, EOS])], 5)
    trainer = trainer_for(tiny())
    assert step(trainer, batch)["tokens/trained"] == 5
    assert_gradients_match(trainer, tiny(), batch)


def test_logprobs_are_taken_at_the_temperature():
    class Fixed(SimpleNamespace):
        vision = None

        def __call__(self, tokens, positions, attend, images):
            return torch.tensor([[2.0, 1.0, 0.0]])

    model = Fixed(device=CPU, dtype=torch.float32, vocabulary_size=3, logits=lambda hidden: hidden, value_head=None)
    found = token_logprobs(model, pack([sample_of([1], [0])], 8)[0], 0.5)
    assert found["logprobs"].item() == pytest.approx(-0.1429, abs=1e-4)


def test_mismatch_is_the_mean_of_ratio_minus_one_minus_log_ratio(tiny):
    logprobs = reference_logprobs(reference(tiny()), [5, 6, 7]).detach()
    batch = Batch([sample_of([5], [6, 7], logprobs=(logprobs - torch.tensor([0.0, 1.0])).numpy())], 2)
    assert step(trainer_for(tiny()), batch)["mismatch_kl"] == pytest.approx((math.e - 2) / 2, abs=1e-4)


@pytest.mark.parametrize("batch", [Batch([], 0), Batch([sample_of([5], [6], math.inf)], 1)], ids=["empty", "infinite"])
def test_no_signal_and_no_finite_gradient_leave_the_weights_alone(tiny, batch):
    trainer = trainer_for(tiny(), Objective(ObjectiveSettings(), 8).loss)
    step(trainer, forest(), lr=1e-2)  # momentum alone would now move them
    before = {name: value.clone() for name, value in trainer.optimizer.state().items()}
    stats = step(trainer, batch, lr=1e-2)
    torch.testing.assert_close(trainer.optimizer.state(), before, rtol=0, atol=0)
    assert batch.samples or stats["loss"] == stats["grad_norm"] == 0
    assert math.isfinite(step(trainer, forest(), lr=1e-2)["grad_norm"])


@pytest.mark.parametrize(
    ("decay", "rates"),
    [("constant", [2, 4, 4, 4, 4]), ("linear", [2, 4, 4, 3, 2]), ("cosine", [2, 4, 4, 3.25, 1.75])],
)
def test_the_learning_rate_warms_up_and_decays(decay, rates):
    settings = OptimizerSettings(lr=4, min_lr=1, warmup_steps=2, decay=decay)
    assert [settings.learning_rate(step, 5) for step in range(1, 6)] == pytest.approx(rates)


def test_a_large_model_is_exported_in_several_files(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("strop.model.files.SINGLE_FILE_BYTES", 150_000)
    monkeypatch.setattr("strop.model.files.SHARD_BYTES", 150_000)
    asyncio.run(trainer_for(tiny()).export(str(tmp_path)))
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    torch.testing.assert_close(reference(tmp_path).state_dict(), reference(tiny()).state_dict(), rtol=0, atol=0)
