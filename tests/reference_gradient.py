"""The gradient of a policy that sampled from part of the vocabulary, computed with `transformers`."""

import pytest
import torch

from tests.tiny import relative_error

OBJECTIVE = {"normaliser": "tokens", "entropy": 0.1, "kl": 0.1}
TEMPERATURE = 0.8


def assert_gradient_matches(trainer, batch, output, model, restrict):
    """After `forward_backward` with `OBJECTIVE`. `restrict(sample, logits)` sets those of the banned tokens to -inf."""
    assert output.sums["mismatch_kl"] < 1e-6 and output.sums["kl"] < 1e-6
    for sample in batch.samples:
        ids = torch.tensor(sample.token_ids).long()
        logprobs = restrict(sample, model(ids[None]).logits[0, sample.trained - 1] / TEMPERATURE).log_softmax(-1)
        chosen = logprobs.gather(1, ids[sample.trained, None])[:, 0]
        assert chosen.tolist() == pytest.approx(sample.logprobs.tolist(), abs=1e-4)
        bonus = OBJECTIVE["entropy"] * -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)
        (-(chosen * torch.tensor(sample.advantages) + bonus).sum() / batch.normaliser).backward()
    for name, parameter in model.named_parameters():
        assert relative_error(trainer.optimizer.masters[name].grad, parameter.grad) < 1e-3, name
