"""The source of batches in SFT and DPO: the validation split, and the examples of each step."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from strop.chat.transcript import Transcript
from strop.core.batch import Batch, Learner, Sample
from strop.core.errors import UsageError
from strop.core.message import Prompt
from strop.core.task import Task
from strop.data.examples import Example
from strop.data.splits import hold_out, without_overlap
from strop.orchestrator.loop import Metrics, metrics_of
from strop.orchestrator.settings import EvalSettings
from strop.orchestrator.tasks import epoch_order


@dataclass(frozen=True)
class Dataset:
    """A step's examples depend only on its number, so a resumed run cannot skip or repeat one."""

    training: list[Example]
    validation: list[Example]
    per_step: int
    seed: int

    @classmethod
    def of(
        cls, examples: list[Example], given: list[Example] | None, count: int | None, per_step: int, seed: int
    ) -> Self:
        """The validation set has `count` prompts, from `given` if there is one, and otherwise from `examples`."""
        if given is None:
            training, validation = hold_out(_tasks(examples), count)
        else:
            tasks = _tasks(given)
            training, validation = without_overlap(
                _tasks(examples), tasks if count is None else hold_out(tasks, count)[1]
            )
        if not training:
            raise UsageError("Every example is in the validation set, so none is left to train on.")
        return cls(
            [examples[task.answer] for task in training],
            [(given or examples)[task.answer] for task in validation],
            min(per_step, len(training)),
            seed,
        )

    def taken_at(self, step: int) -> list[Example]:
        count = len(self.training)
        places = (divmod(position, count) for position in range((step - 1) * self.per_step, step * self.per_step))
        return [self.training[epoch_order(self.seed, "data", epoch, count)[index]] for epoch, index in places]

    def steps_in(self, epochs: float) -> int:
        return max(1, math.ceil(round(epochs * len(self.training) / self.per_step, 6)))

    def described(self, steps: int) -> str:
        kind = "Pairs" if len(self.training[0].sides) == 2 else "Conversations"
        return (
            f"{kind}: {len(self.training):,} for training and {len(self.validation):,} for validation, "
            f"{self.per_step:,} a step. Epochs: {steps * self.per_step / len(self.training):.3g}."
        )

    @cached_property
    def state(self) -> dict[str, Any]:
        """The state for a checkpoint, with a digest of all the training examples in order."""
        digest = hashlib.blake2b(digest_size=16)
        for each in (each for example in self.training for side in example.sides for each in side):
            digest.update(each.token_ids.astype("<i4").tobytes() + each.trained.astype("<i4").tobytes())
            digest.update("".join(span.image.digest for span in each.images).encode())
        return {"digest": digest.hexdigest(), "validates": bool(self.validation)}


def _tasks(examples: list[Example]) -> list[Task]:
    def prompt(example: Example) -> Prompt:
        return [{"role": "system", "content": example.system_prompt}, {"role": "user", "content": example.prompt}]

    return [Task(prompt(example), index, source=example.where) for index, example in enumerate(examples)]


@dataclass
class ExampleSource:
    """A `BatchSource`."""

    dataset: Dataset
    trainer: Learner
    settings: EvalSettings

    async def next_batch(self, step: int) -> Batch:
        self._batch = batch_of(self.dataset.taken_at(step))
        return self._batch

    def report(self, step: int, stats: Metrics) -> Metrics:
        return {
            **{key: value for key, value in stats.items() if key != "mismatch_kl"},
            "epoch": step * self.dataset.per_step / len(self.dataset.training),
            "tokens/read": sum(len(sample.token_ids) for sample in self._batch.samples),
        }

    def failure(self, steps: int) -> None:
        """Every example was checked when it was read."""

    def state(self) -> Mapping[str, Any]:
        return self.dataset.state

    async def evaluate(self, step: int) -> Metrics:
        if not (examples := self.dataset.validation[: self.settings.count(len(self.dataset.validation))]):
            return {}
        measured = metrics_of([await self.trainer.forward_backward(batch_of(examples), backward=False)])
        return {f"eval/{key}": measured[key] for key in ("loss", "margin", "accuracy") if key in measured}

    async def close(self) -> None:
        """Nothing is in flight."""


def batch_of(examples: Sequence[Example]) -> Batch:
    loaded = [example.with_image_data() for example in examples]
    if len(loaded[0]) == 2:
        return preference_batch([(chosen, rejected) for chosen, rejected in loaded])
    return likelihood_batch([sequence for (side,) in loaded for sequence in side])


def likelihood_batch(examples: Sequence[Transcript]) -> Batch:
    """A batch for SFT, whose loss is the mean over the trained tokens."""
    return Batch([_sample(example) for example in examples], sum(len(example.trained) for example in examples))


def preference_batch(pairs: Sequence[tuple[Sequence[Transcript], Sequence[Transcript]]]) -> Batch:
    """A batch for DPO, whose loss is the mean over pairs. A pair holds the chosen and the rejected sequences."""
    samples = []
    for number, (chosen, rejected) in enumerate(pairs):
        weight = 1 / sum(len(example.trained) for example in (*chosen, *rejected))
        samples += [_sample(example, weight, 1, number) for example in chosen]
        samples += [_sample(example, weight, -1, number) for example in rejected]
    return Batch(samples, len(pairs))


def _sample(example: Transcript, weight: float = 1, advantage: float = 1, sequence: int = -1) -> Sample:
    token_ids, trained, images = example
    ones = np.ones(len(trained), dtype=np.float32)
    return Sample(token_ids, trained, ones * weight, ones * advantage, np.zeros_like(ones), sequence, images=images)
