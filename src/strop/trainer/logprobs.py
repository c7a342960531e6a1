"""The log-probability of each trained token, without the logits of a whole micro-batch."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from strop.model.attention import TreeAttention
from strop.model.model import Model
from strop.trainer.packing import Pack

CHUNK_LOGITS = 2**24
KEPT_CHUNKS = 3  # these keep their 64 MiB for the backward pass; any others are computed again


def target_logprobs(model: Model, pack: Pack, temperature: float) -> Tensor:
    """log π of each of the pack's targets, at the sampling temperature: [trained tokens]."""
    tensor = partial(torch.as_tensor, device=model.device)
    hidden = model(tensor(pack.tokens), tensor(pack.positions), TreeAttention(pack.positions, model.device))

    def pick(states: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        logits = model.logits(states)
        logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        # Unlike indexing, this adds up the gradients of a repeated entry in a fixed order.
        return logprobs.flatten().index_select(0, rows * logprobs.shape[1] + targets)

    # Where replies part, one row predicts several targets, and its logits are computed once.
    rows, row_of_target = np.unique(pack.rows, return_inverse=True)
    size = max(1, CHUNK_LOGITS // model.vocabulary_size)
    chunk_of_target, targets = row_of_target // size, pack.targets
    pieces = []
    for chunk, states in enumerate(hidden.index_select(0, tensor(rows)).split(size)):
        chosen = chunk_of_target == chunk
        arguments = states, tensor(row_of_target[chosen] % size), tensor(targets[chosen])
        pieces.append(pick(*arguments) if chunk < KEPT_CHUNKS else checkpoint(pick, *arguments, use_reentrant=False))
    return torch.cat(pieces)[tensor(chunk_of_target.argsort(kind="stable").argsort())]
