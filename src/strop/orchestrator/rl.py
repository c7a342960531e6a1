"""The source of batches in reinforcement learning: rollouts, their metrics, and evaluation."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from statistics import fmean
from typing import Any

from strop.algorithms.objective import Objective
from strop.core.batch import Batch
from strop.core.errors import PromptTooLong, RunError, StropError, UsageError
from strop.core.sampler import derive_seed
from strop.core.task import label_of, to_json
from strop.core.trace import Group, Trace, reward_seconds, truncation_of
from strop.envs.env import Env
from strop.orchestrator.loop import Logger, Metrics
from strop.orchestrator.rollouts import RolloutRunner, Rollouts
from strop.orchestrator.settings import EvalSettings
from strop.rewards.named import extractor_of, has_answer
from strop.rewards.reward import reported

GROUPS_IN_FLIGHT = 256  # in an evaluation, which may have any number of tasks


class RolloutSource:
    """A `BatchSource`. A step's rollouts run inside the context `sampling`, and its training follows."""

    def __init__(
        self,
        envs: Mapping[str, Env],
        rollouts: Rollouts,
        evaluation: "Evaluation",
        objective: Objective,
        logger: Logger,
        sampling: Callable[[], AbstractAsyncContextManager[None]],
        seed: int,
    ) -> None:
        self._rollouts, self._evaluation, self._objective = rollouts, evaluation, objective
        self._envs, self._logger, self._sampling_context, self._seed = envs, logger, sampling, seed

    async def next_batch(self, step: int) -> Batch:
        async with self._sampling_context():
            self._groups, self._sampling_metrics = await self._rollouts.take(version=step - 1)
        self._plan = self._objective.plan(self._groups, derive_seed(self._seed, "train_fraction", step))
        return self._plan.batch

    def report(self, step: int, stats: Metrics) -> Metrics:
        self._logger.traces(step, "train", self._groups, self._plan)
        measured = training_metrics(self._groups, self._envs, step - 1)
        return {**measured, "signal": self._plan.signal, **self._sampling_metrics, **stats}

    def failure(self, steps: int) -> StropError | None:
        traces = [trace for group in self._groups for trace in group.traces]
        if not (error := traces[0].error) or any(trace.reward is not None for trace in traces):
            return None
        return (UsageError if error.kind == PromptTooLong.kind else RunError)(
            f"Every rollout of the last {steps} step{'s' * (steps > 1)} failed, as on {label_of(traces[0].task)}: "
            f"{error.message}\nFix that and run again. Training resumes from before the failed steps."
        )

    def state(self) -> Mapping[str, Any]:
        return self._rollouts.state()

    async def evaluate(self, step: int) -> Metrics:
        if groups := await self._evaluation.run():
            self._logger.traces(step, "eval", groups)
        return scores_by_env(groups, answers_found(groups, self._envs), "eval")

    async def close(self) -> None:
        await self._rollouts.close()


class Evaluation:
    """Every evaluation uses the same tasks and seeds, so two of them differ only by the weights."""

    def __init__(self, envs: Mapping[str, Env], runner: RolloutRunner, settings: EvalSettings, seed: int) -> None:
        self._envs = envs
        self._runner = replace(runner, params=replace(runner.params, **settings.sampling))
        self._settings = settings
        self._seed = seed
        self._slots = asyncio.Semaphore(GROUPS_IN_FLIGHT)
        self.tasks = [
            (name, index) for name, env in envs.items() for index in range(settings.count(len(env.eval_tasks)))
        ]

    async def run(self) -> list[Group]:
        return await asyncio.gather(*(self.group(name, index) for name, index in self.tasks))

    async def group(self, name: str, index: int) -> Group:
        env, seed = self._envs[name], derive_seed(self._seed, "eval", name, index)
        async with self._slots:
            return await self._runner.group(name, env, env.eval_tasks[index], self._settings.samples, seed)


def answers_found(groups: Sequence[Group], envs: Mapping[str, Env]) -> dict[Trace, bool]:
    """For each rollout that has a reply, whether its environment's extractor finds an answer in it."""
    extractors = {name: extractor_of(env.rewards) for name, env in envs.items()}
    return {
        trace: has_answer(trace.reply, extractors[group.env])
        for group in groups
        for trace in group.traces
        if trace.nodes
    }


def scores(groups: Sequence[Group], answered: Mapping[Trace, bool]) -> Metrics:
    """Mean rewards of the rollouts that have them, the count of failures, and the replies' lengths and endings."""
    traces = [trace for group in groups for trace in group.traces]
    parts = defaultdict(list)
    for trace in traces:
        for name, value in (trace.rewards | reported(trace)).items():
            parts[f"reward/{name}"].append(value)
    lengths = [trace.sampled_tokens for trace in traces if trace.nodes]
    return {
        "reward": _mean([trace.reward for trace in traces if trace.reward is not None]),
        **{key: _mean(values) for key, values in parts.items()},
        "errors": sum(trace.reward is None for trace in traces),
        "truncated": _mean([trace.truncated for trace in traces]),
        "truncated/tokens": _mean([truncation_of(trace) == "tokens" for trace in traces]),
        "truncated/turns": _mean([truncation_of(trace) == "turns" for trace in traces]),
        "no_answer": _mean([not answered[trace] for trace in traces if trace.nodes]),
        "completion_length/mean": _mean(lengths),
        "completion_length/max": max(lengths, default=None),
    }


def scores_by_env(groups: Sequence[Group], answered: Mapping[Trace, bool], prefix: str) -> Metrics:
    return {
        f"{prefix}/{env}/{key}": value
        for env in dict.fromkeys(group.env for group in groups)
        for key, value in scores([group for group in groups if group.env == env], answered).items()
    }


def training_metrics(groups: Sequence[Group], envs: Mapping[str, Env], version: int) -> Metrics:
    """The metrics of a step's groups, including those that dynamic sampling replaced.

    `version` is the weight version at the start of the step.
    """
    traces = [trace for group in groups for trace in group.traces]
    nodes = [node for trace in traces for node in trace.nodes if node.versions]
    tokens = sum(trace.sampled_tokens for trace in traces)
    seconds: dict[str, float] = defaultdict(float)
    for trace in traces:
        for name, spent in reward_seconds(trace).items():
            seconds[f"time/reward/{name}"] += spent
    answered = answers_found(groups, envs)
    return {
        **scores(groups, answered),
        **scores_by_env(groups, answered, "env"),
        "rollouts": len(traces),
        "same_reply": _same_reply(groups),
        # The mean negative log-probability of sampled tokens estimates the entropy, without a forward pass.
        "entropy": -sum(float(node.logprobs.sum()) for node in nodes) / tokens if tokens else None,
        "staleness/max": max((version - node.versions[0].version for node in nodes), default=0),
        **seconds,
    }


def _same_reply(groups: Sequence[Group]) -> float | None:
    """The share of scored rollouts that gave the most common final reply.

    Returns None if all the step's tasks have the same answer, because identical replies are then expected.
    """
    tasks = [group.traces[0].task for group in groups]
    answers = {to_json(task.prompt if task.answer is None else task.answer) for task in tasks}
    replies = Counter(
        (trace.reply, to_json([call["function"] for message in trace.messages for call in message.tool_calls]))
        for group in groups
        for trace in group.traces
        if trace.reward is not None
    )
    return max(replies.values()) / replies.total() if replies and len(answers) > 1 else None


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
