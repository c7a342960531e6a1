"""Training with top-p, top-k and min-p, and evaluation with sampling settings of its own."""

import asyncio

import pytest
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import strop
from strop.algorithms.objective import Objective
from strop.commands.build import build_trainer, load_engine, load_template
from strop.commands.config import resolve
from strop.core.sampler import SamplingParams
from strop.orchestrator.rollouts import RolloutRunner
from tests.reference_gradient import OBJECTIVE, TEMPERATURE, assert_gradient_matches
from tests.runs import small_run, traces
from tests.server.served import served
from tests.tiny import reference

WARPERS = {"top_p": TopPLogitsWarper, "top_k": TopKLogitsWarper, "min_p": MinPLogitsWarper}


async def forking(task, chat):
    reply = await chat.say(task.prompt)
    for text in ("Left", "Right"):
        await chat.complete([*task.messages, reply, {"role": "user", "content": text}])


@pytest.mark.parametrize("limit", [{"top_p": 0.5}, {"top_k": 3}, {"min_p": 0.6}, {"top_k": 9, "top_p": 0.8}], ids=str)
def test_the_gradient_is_that_of_transformers_with_its_own_warpers(tiny, monkeypatch, limit):
    monkeypatch.setattr("strop.trainer.gradient.CHUNK_LOGITS", 260 * 5)
    config, _ = resolve({"model": str(tiny()), "device": "cpu", "dtype": "float32", "objective": OBJECTIVE})
    template, trainer = load_template(config), build_trainer(config)
    env = strop.Env([strop.Task("Hi")], rollout=forking, rewards=[lambda trace: sum(map(ord, trace.reply)) % 7])

    async def step():
        params = SamplingParams(4, temperature=TEMPERATURE, return_kept=True, **limit)
        runner = RolloutRunner(load_engine(config, template.tokenizer), template, params, 60)
        batch = (
            Objective(config.objective, 4, TEMPERATURE).plan([await runner.group("env", env, env.tasks[0], 4, 0)]).batch
        )
        return batch, await trainer.forward_backward(batch)

    batch, output = asyncio.run(step())
    warp = LogitsProcessorList(WARPERS[key](value) for key, value in limit.items())
    assert_gradient_matches(trainer, batch, output, reference(tiny()), lambda sample, logits: warp(None, logits))


def test_a_run_on_strops_server_equals_one_in_process_and_evaluation_has_its_own_settings(tiny, tmp_path):
    config = small_run(tmp_path, tiny(), steps=2, eval={"top_k": 1, "max_tokens": 3})
    config["rollout"]["top_p"] = 0.5
    rows = strop.rl(config).metrics
    with served(tiny()) as client:
        remote = strop.rl(config | {"output_dir": str(tmp_path / "remote"), "inference": {"urls": client.url}}).metrics
    assert all(row["mismatch_kl"] < 1e-6 and row["grad_norm"] > 0 for row in rows[1:] + remote[1:])
    assert remote[1]["grad_norm"] == pytest.approx(rows[1]["grad_norm"], rel=1e-3)

    alone = strop.evaluate(config | {"output_dir": str(tmp_path / "eval")}).output_dir
    for saved in traces(tmp_path / "run", "eval-*.jsonl") + traces(alone, "*.jsonl"):
        assert saved["max_tokens"] == 3 and min(saved["nodes"][-1]["logprobs"]) > -1e-6


def test_a_back_end_that_cannot_return_the_kept_tokens_is_refused(tiny, tmp_path, monkeypatch):
    config = small_run(tmp_path, tiny(), rollout={"min_p": 0.1})
    with pytest.raises(strop.UsageError, match="min_p cannot be used in training with vLLM"):
        strop.rl(config | {"inference": {"backend": "vllm"}})
    monkeypatch.setattr("strop.inference.engine.sampling._kept", lambda logits, row: None)
    with served(tiny()) as client, pytest.raises(strop.UsageError, match="does not return the tokens"):
        strop.rl(config | {"inference": {"urls": client.url}})
