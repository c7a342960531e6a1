"""The trainer's interface and its data. The trainer knows nothing of rewards, groups or environments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from strop.core.images import ImageSpan
from strop.core.masks import Masks
from strop.core.sampler import Routing

Logprobs = dict[str, NDArray[np.float32]]
"""The log-probabilities of a sample's trained tokens under the "policy", and any "reference" and "teacher"."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One token sequence to train on. `trained` holds the indices of the tokens that get a loss.

    `weights`, `advantages` and `logprobs` have one entry for each of those tokens. `logprobs` are the sampler's.
    `earlier` holds the log-probabilities of the old policy, the reference model and the teacher, from before the step's
    first update. Samples with the same `sequence` are put in the same micro-batch, unless it is -1.
    """

    token_ids: NDArray[np.int32]
    trained: NDArray[np.intp]
    weights: NDArray[np.float32]
    advantages: NDArray[np.float32]
    logprobs: NDArray[np.float32]
    sequence: int = -1
    minibatch: int = 0
    earlier: Logprobs = field(default_factory=dict)
    kept_ids: NDArray[np.int32] | None = None
    """With top-p, top-k or min-p: the tokens that each trained token was drawn from, one set after another."""
    kept_counts: NDArray[np.int32] | None = None
    routing: Routing | None = None
    """With a mixture of experts: the sampler's choices for each of `token_ids`."""
    allowed: Masks = field(default_factory=list)
    """If a grammar constrained any of the trained tokens, what it allowed for each of them."""
    targets: NDArray[np.int32] | None = None
    """The tokens to predict at `trained`, if not those that are there. `trained` may then repeat an index."""
    images: Sequence[ImageSpan] = ()


@dataclass(frozen=True)
class Batch:
    """Samples, which form trees wherever they share a prefix.

    The loss is the sum of weight × loss over the trained tokens, divided by `normaliser`. `temperature` is the one
    that the samples were drawn at. The last three fields tell the training loop how to take its updates.
    """

    samples: list[Sample]
    normaliser: float
    temperature: float = 1.0
    minibatches: int = 1
    epochs: int = 1
    needs_old_logprobs: bool = False

    def split(self) -> list["Batch"]:
        """Split into minibatches. Each one's normaliser is the batch's, divided by the number of minibatches."""
        parts = ([sample for sample in self.samples if sample.minibatch == each] for each in range(self.minibatches))
        return [Batch(samples, self.normaliser / self.minibatches, self.temperature) for samples in parts]


@dataclass(frozen=True)
class Output:
    """The result of a forward pass: each sample's log-probabilities, and sums over the batch.

    If `sums` has both `<name>` and `<name>/weight`, divide the first by the second to get a weighted mean.
    """

    logprobs: list[Logprobs]
    sums: Mapping[str, float]


class Learner(Protocol):
    """The trainer, in this process or in others. A folder is a path or a URL."""

    async def start(self, checkpoint: str | None) -> None:
        """Start from the initial model, or resume from a checkpoint folder that `save` wrote."""

    async def forward_backward(self, batch: Batch, *, backward: bool = True) -> Output:
        """Compute the batch's loss, and add its gradient to those since the last `optim_step`."""

    async def optim_step(self, lr: float) -> float:
        """Apply the gradient, unless it is zero or not finite, and return its norm before clipping."""

    async def save(self, folder: str) -> None:
        """Add the weights and the optimizer's state to a folder."""

    async def export(self, folder: str) -> None:
        """Add the model to a folder, in Hugging Face format."""

    async def send_weights(self, method: str, action: str, **arguments: Any) -> Any:
        """Call the method named `action` on the `Sender` whose key in `SENDERS` is `method`."""
