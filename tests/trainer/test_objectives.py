"""Whole objectives through the trainer, with `transformers` as the oracle."""

import asyncio
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from strop.algorithms.objective import Objective
from strop.algorithms.settings import PRESETS
from strop.chat.transcript import Transcript
from strop.commands.build import build_trainer
from strop.commands.config import resolve
from strop.core.batch import Batch
from strop.core.errors import UsageError
from strop.core.message import Message
from strop.core.sampler import Completion
from strop.core.task import Task
from strop.core.trace import Group, Trace, add_node, node_of
from strop.orchestrator.sft import likelihood_batch, preference_batch
from strop.trainer.client import decode, encode
from strop.trainer.optimizer import orthogonalised
from tests.tiny import byte_tokenizer, reference, reference_logprobs, relative_error, sample_of, save_tiny
from tests.trainer.test_trainer import forest, reference_backward, step, trainer_for


def config_for(model, **changes):
    values = {"model": str(model), "device": "cpu", "dtype": "float32", "optimizer": {"lr": 0.0, "max_grad_norm": 0.0}}
    return resolve({**values, **changes})[0]


def gradient(trainer):
    return torch.cat([master.grad.flatten() for master in trainer.optimizer.masters.values()])


@torch.no_grad()
def disturb(trainer, scale=0.02):
    """Move the policy away from the reference, and an adapter or a value head away from 0."""
    generator = torch.Generator().manual_seed(1)
    for master in trainer.optimizer.masters.values():
        master.add_(scale * torch.randn(master.shape, generator=generator))
    return trainer


def random_groups(rng):
    """Rollouts that fork, so that a sequence can be several samples."""

    def tokens(most):
        return [rng.randrange(4, 8) for _ in range(rng.randint(1, most))]

    def trace(prompt):
        made = Trace(Task("x"), [node_of(None, Message(role="user", content=""), prompt)], reward=rng.random())
        for _ in range(rng.randint(1, 3)):
            reply = tokens(9)
            sampled = Completion(reply, [rng.uniform(-7, -5) for _ in reply])
            add_node(
                made, node_of(rng.randrange(len(made.nodes)), Message(role="assistant", content=""), tokens(2), sampled)
            )
        return made

    return [Group("env", [trace(prompt) for _ in range(3)]) for prompt in (tokens(12), tokens(12))]


@pytest.mark.integration
@pytest.mark.parametrize(("preset", "architecture"), [*((each, "llama") for each in PRESETS), ("gspo", "bloom")])
def test_the_micro_batch_size_does_not_change_the_gradient(tiny, preset, architecture):
    teacher = {"teacher": str(tiny("qwen3"))} if preset == "distill" else {}
    config = config_for(tiny(architecture), objective={"preset": preset, "kl": 0.1, "entropy": 0.1, **teacher})
    trainer, objective = disturb(build_trainer(config)), Objective(config.objective, 16, 0.9)

    @settings(max_examples=5, derandomize=True, deadline=None)
    @given(st.integers(0, 2**32), st.integers(1, 40))
    def check(seed, tokens):
        batch, found = objective.plan(random_groups(random.Random(seed))).batch, []
        for limit in (tokens, 10_000):
            trainer._settings = config.trainer.model_copy(update={"tokens_per_microbatch": limit})
            found.append((step(trainer, batch)["loss"], gradient(trainer)))
        assert found[0][0] == pytest.approx(found[1][0], abs=1e-5)
        assert relative_error(found[0][1], found[1][1]) < 1e-5

    check()


@pytest.mark.parametrize("teacher", ["qwen3", "bloom"])
def test_teacher_reference_and_entropy_match_transformers(tiny, tmp_path, teacher):
    objective = {"preset": "distill", "teacher": str(tiny(teacher)), "kl": 0.5, "entropy": 0.25}
    trainer, batch = disturb(build_trainer(config_for(tiny(), objective=objective))), forest()
    asyncio.run(trainer.export(str(tmp_path)))
    policy, start, teacher_model = reference(tmp_path), reference(tiny()), reference(tiny(teacher))
    total = 0
    for sample in batch.samples:
        rows, sampled = sample.trained - 1, torch.as_tensor(sample.logprobs)
        own, first, taught = (
            reference_logprobs(m, sample.token_ids, 0.8)[rows] for m in (policy, start, teacher_model)
        )
        logits = policy(torch.as_tensor(sample.token_ids)[None].long()).logits[0, rows] / 0.8
        entropies, gap = torch.distributions.Categorical(logits=logits).entropy(), first.detach() - own
        losses = -(own - sampled).exp() * (taught.detach() - sampled) + 0.5 * (gap.exp() - gap - 1) - 0.25 * entropies
        total += losses.sum() / batch.normaliser
    total.backward()
    assert step(trainer, batch)["loss"] == pytest.approx(total.item(), rel=1e-4)
    for name, master in trainer.optimizer.masters.items():
        assert relative_error(master.grad, policy.get_parameter(name).grad) < 1e-4, name


def test_a_teacher_with_another_tokenizer_is_refused(tiny, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<other>"])
    tokenizer.save_pretrained(save_tiny(tmp_path))
    with pytest.raises(UsageError, match="another tokenizer"):
        build_trainer(config_for(tiny(), objective={"preset": "distill", "teacher": str(tmp_path)}))


def example(prompt, reply):
    sample = sample_of(prompt, reply)
    return Transcript(sample.token_ids, sample.trained)


PAIRS = [([5, 6, 7], [8, 9, 10], [8, 11]), ([5, 6, 20, 21], [30], [31, 32, 33, 34])]


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
@pytest.mark.integration
def test_dpo_matches_trl_and_runs_a_prompt_once(tiny, tmp_path, architecture):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    config = config_for(tiny(architecture), objective={"loss": "dpo", "dpo_beta": 0.3})
    trainer = disturb(build_trainer(config))
    asyncio.run(trainer.export(str(tmp_path)))
    found = step(trainer, preference_batch([([example(p, good)], [example(p, bad)]) for p, good, bad in PAIRS]))

    policy = reference(tmp_path)
    options = DPOConfig(str(tmp_path / "trl"), beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False)
    rows = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    trl = DPOTrainer(
        policy, reference(tiny(architecture)), options, train_dataset=rows, processing_class=byte_tokenizer()
    )
    inputs = trl.data_collator([dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), p, strict=True)) for p in PAIRS])
    loss = trl.compute_loss(policy, inputs)
    loss.backward()
    assert found["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert found["margin"] == pytest.approx(trl._metrics["eval"]["rewards/margins"][0], abs=1e-5)
    for name, master in trainer.optimizer.masters.items():
        torch.testing.assert_close(
            master.grad, policy.get_parameter(name.removeprefix("wrapped.")).grad, rtol=0, atol=1e-5
        )
    assert found["tokens/computed"] == (10 if architecture == "llama" else 20)


def test_a_forward_pass_gives_the_loss_of_transformers_and_changes_nothing(tiny):
    trainer = build_trainer(config_for(tiny(), objective={"loss": "likelihood"}))
    ids = torch.tensor([[5, 6, 7, 8, 9]])
    expected = reference(tiny())(ids, labels=ids.masked_fill(ids < 7, -100)).loss.item()
    found = asyncio.run(trainer.forward_backward(likelihood_batch([example([5, 6], [7, 8, 9])]), backward=False)).sums
    assert found["loss"] == pytest.approx(expected, abs=1e-5)
    assert not gradient(trainer).any()


def test_several_updates_are_the_steps_of_their_minibatches_in_turn(tiny):
    config = config_for(tiny(), objective={"loss": "weighted"})
    samples = [replace(sample, minibatch=index % 2) for index, sample in enumerate(forest().samples)]
    batch = Batch(samples, 100.0, minibatches=2, epochs=2)
    halves = [samples[0::2], samples[1::2]]
    whole, parts = build_trainer(config), build_trainer(config)
    found = step(whole, decode(encode(batch)), lr=1e-3)
    rows = [step(parts, Batch([replace(each, minibatch=0) for each in half], 50.0), lr=1e-3) for half in halves * 2]
    torch.testing.assert_close(whole.optimizer.state(), parts.optimizer.state(), rtol=0, atol=0)
    assert found["mismatch_kl"] == rows[0]["mismatch_kl"]
    assert found["loss"] == pytest.approx(sum(row["loss"] for row in rows) / 4)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_value_head_learns_and_is_kept_in_checkpoints_only(tiny, tmp_path, architecture):
    config = config_for(tiny(architecture), objective={"preset": "ppo", "gae_lambda": 1.0})
    trainer, batch = build_trainer(config), Batch([sample_of([5], [6, 7], 1.0), sample_of([8], [9, 9], -1.0)], 4)
    losses = [step(trainer, batch, lr=1e-3)["value_loss"] for _ in range(8)]
    assert losses[0] == 0.5 and losses[-1] < 0.4
    asyncio.run(trainer.save(str(tmp_path / "saved")))
    asyncio.run((resumed := build_trainer(config)).start(str(tmp_path / "saved")))
    assert step(resumed, batch, lr=1e-3) == step(trainer, batch, lr=1e-3)
    asyncio.run(trainer.export(str(tmp_path / "model")))
    assert b"value_head" not in (tmp_path / "model" / "model.safetensors").read_bytes()


def test_muon_matches_torch_for_hidden_matrices_and_adamw_takes_the_rest(tiny, monkeypatch):
    # torch's Muon orthogonalises in bfloat16.
    monkeypatch.setattr("strop.trainer.optimizer.orthogonalised", lambda x, _: orthogonalised(x, torch.bfloat16))
    options = {"name": "muon", "max_grad_norm": 0, "weight_decay": 0.5, "eps": 1e-5}
    trainer, oracle = trainer_for(tiny(), optimizer=options), reference(tiny())
    before = {name: parameter.detach().clone() for name, parameter in oracle.named_parameters()}
    hidden = {name: parameter for name, parameter in oracle.named_parameters() if "proj" in name}
    rest = [{"params": p, "weight_decay": 0.5 * (p.ndim > 1)} for n, p in oracle.named_parameters() if n not in hidden]
    theirs = torch.optim.Muon(hidden.values(), 1e-3, 0.5, adjust_lr_fn="match_rms_adamw")
    optimizers = theirs, torch.optim.AdamW(rest, 1e-3, eps=1e-5)
    for batch in (forest(), Batch(forest().samples[:3], 100.0)):
        oracle.zero_grad()
        reference_backward(oracle, batch)
        for optimizer in optimizers:
            optimizer.step()
        step(trainer, batch, lr=1e-3)
    for name, master in trainer.optimizer.masters.items():
        expected = oracle.get_parameter(name).detach() - before[name]
        assert (master.data - before[name] - expected).norm() < 0.12 * expected.norm(), name  # rounding
