"""The steps of supervised training."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from strop.algorithms.supervised import likelihood_batch, preference_batch
from strop.core.batch import Batch, Learner
from strop.orchestrator.loop import Journal, Position, salvage
from strop.orchestrator.metrics import Metrics
from strop.orchestrator.settings import EvalSettings
from strop.run.sft.dataset import Dataset
from strop.run.sft.examples import Example

VALIDATED = ("loss", "margin", "accuracy")


@dataclass
class Lessons:
    dataset: Dataset
    trainer: Learner
    journal: Journal
    evaluation: EvalSettings
    position: Position
    steps: int
    _logged: bool = field(default=True, init=False)  # whether the trainer's last step is in the journal

    async def run(self) -> None:
        """Train to the last step. However it ends, by cancellation too, the finished steps are in a checkpoint."""
        try:
            await self._finish({})
            while self.position.step < self.steps:
                await self._finish(await self._step(self.position.step + 1))
                await self.journal.checkpoint(self.position, last=False)
            await self.journal.checkpoint(self.position, last=True)
        except BaseException:
            if self._logged:
                await salvage(self.journal.checkpoint(self.position, last=True), self.position.step)
            raise

    async def _step(self, step: int) -> Metrics:
        start = time.perf_counter()
        batch = batch_of(self.dataset.taken_at(step))
        stats = await self.trainer.step(batch)
        self.position, self._logged = Position(step, self.position.rollouts), False
        return {
            **{key: value for key, value in stats.items() if key != "mismatch_kl"},
            "epoch": step * self.dataset.per_step / len(self.dataset.training),
            "tokens/read": sum(len(sample.token_ids) for sample in batch.samples),
            "time/step": time.perf_counter() - start,
        }

    async def _finish(self, metrics: Metrics) -> None:
        """Validate if that is due, and log the step come what may."""
        step, every = self.position.step, self.evaluation.every
        try:
            if every and (step % every == 0 or step == self.steps) and not self.journal.evaluated(step):
                metrics |= await self._validate()
        finally:
            if metrics:
                self.journal.metrics(step, metrics)
                self._logged = True

    async def _validate(self) -> Mapping[str, float]:
        if not (examples := self.dataset.validation[: self.evaluation.count(len(self.dataset.validation))]):
            return {}
        start = time.perf_counter()
        measured = await self.trainer.measure(batch_of(examples))
        scores = {f"eval/{key}": measured[key] for key in VALIDATED if key in measured}
        return {**scores, "time/eval": time.perf_counter() - start}


def batch_of(examples: Sequence[Example]) -> Batch:
    if len(examples[0].sides) == 2:
        return preference_batch([(example.sides[0], example.sides[1]) for example in examples])
    return likelihood_batch([sequence for example in examples for sequence in example.sides[0]])
