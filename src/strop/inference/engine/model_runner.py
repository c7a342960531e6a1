"""Run the model on a scheduled batch."""

from collections import defaultdict
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from strop.core.errors import RunError
from strop.core.sampler import Ranked, Routing
from strop.inference.engine import sampling
from strop.inference.engine.cache import CacheAttention, KVCache
from strop.inference.engine.cpu_decoder import CpuDecoder, has_cpu_decoder
from strop.inference.engine.cuda_graphs import CudaGraphs, supports_cuda_graphs
from strop.inference.engine.scheduler import ScheduledBatch
from strop.inference.engine.sequence import Sampled, Sequence
from strop.model.activations import ActivationCache
from strop.model.model import Model
from strop.model.vision import ImageInputs, Segment

LOGITS_CHUNK = 128  # prompt tokens whose logits are in memory at once


class BatchedModelRunner:
    """Runs a batch in one forward pass. It owns the KV cache."""

    def __init__(
        self, model: Model, capacity: int, state_rows: int = 0, activations: ActivationCache | None = None
    ) -> None:
        self._model, self._activations = model, activations
        self._cache = KVCache(capacity, state_rows, model.dtype)
        self._after_drafts: dict[int, Tensor] = {}  # the latest pass's logits at its draft tokens, by their indices

    @cached_property
    def _fastest(self) -> Model | CpuDecoder:
        return CpuDecoder(self._model, self._activations) if has_cpu_decoder(self._model) else self._model

    @cached_property
    def _graphs(self) -> CudaGraphs | None:
        return CudaGraphs(self._model, self._cache) if supports_cuda_graphs(self._model) else None

    def reset(self) -> None:
        """Free the KV cache and the CPU's packed copy of the weights. CUDA graphs stay."""
        self._cache.free()
        self._after_drafts = {}
        vars(self).pop("_fastest", None)
        if graphs := vars(self).get("_graphs"):
            graphs.table.clear()

    def sample(self, batch: ScheduledBatch) -> list[Sampled]:
        """The next token of each ready sequence."""
        only_decodes = len(batch.tokens) == len(batch.spans) and batch.ready and not batch.scored and not batch.drafts
        if only_decodes and self._graphs:
            images = self._images(batch)
            if not (images and len(images.rows)):
                return _decode_by_graph(self._graphs, batch, images)
        return _sample(self.logits(batch), batch)

    def sample_after_drafts(self, seqs: list[Sequence], indices: list[int]) -> list[Sampled]:
        """The next token of sequences that have just drawn the draft tokens at these indices of the latest pass."""
        return sampling.sample(torch.stack([self._after_drafts[index] for index in indices]), seqs)

    def logits(self, batch: ScheduledBatch) -> Tensor:
        """The next-token logits of the ready sequences: [ready, vocabulary]. Also fills in `prompt_logprobs`."""
        model, device = self._fastest, self._model.device
        images = self._images(batch)
        attend = CacheAttention(self._cache, batch, device, images.bidirectional if images else ())
        hidden = model(torch.tensor(batch.tokens, device=device), attend.positions, attend, images)
        if batch.scored:
            _add_prompt_logprobs(self._model, hidden[batch.scored_indices], batch.scored)
        distinct = list(dict.fromkeys(batch.ready_indices))  # identical sequences share their logits
        rows = [*distinct, *batch.drafts.values()]
        logits = model.logits(hidden[rows])
        if self._activations:
            self._activations.store_logits(attend.slots.numpy()[rows], logits)
        self._after_drafts = {index: logits[row] for row, index in enumerate(batch.drafts.values(), len(distinct))}
        logits = logits[: len(distinct)]
        if len(distinct) == len(batch.ready_indices):
            return logits
        row_of = {index: row for row, index in enumerate(distinct)}
        return logits[[row_of[index] for index in batch.ready_indices]]

    def _images(self, batch: ScheduledBatch) -> ImageInputs | None:
        if not any(seq.params.images for seq in batch.owners):
            return None
        spans = zip(batch.owners, batch.spans, strict=True)
        return self._model.image_inputs(
            [Segment(seq.tokens, seq.params.images, len(slots) - count, len(slots)) for seq, (count, slots) in spans]
        )

    def routing(self, seq: Sequence) -> Routing:
        """For a mixture of experts. The sequence must still hold its cache slots."""
        return self._cache.routing(seq.slots[seq.params.routing_start : seq.cached], len(self._model.blocks()))


class UnsharedModelRunner:
    """For a model that cannot share prefixes, and keeps its own kind of cache.

    Sequences that start together with prompts of one length, as those of a group do, need no padding and form a batch.
    """

    def __init__(self, model: Model) -> None:
        self._model: Any = model
        self._batches: list[tuple[list[Sequence], Any]] = []  # each with its cache

    def reset(self) -> None:
        self._batches = []

    def sample(self, batch: ScheduledBatch) -> list[Sampled]:
        return _sample(self.logits(batch), batch)

    def logits(self, batch: ScheduledBatch) -> Tensor:
        new, results = dict.fromkeys(batch.ready), []
        for seqs, cache in self._batches:
            if cache is not None and (rows := [row for row, seq in enumerate(seqs) if seq in new]):
                results.append(
                    self._decode([seqs[row] for row in rows], cache, rows if len(rows) < len(seqs) else None)
                )
                for row in rows:
                    del new[seqs[row]]
        alike = defaultdict(list)
        for seq in new:
            alike[len(seq.tokens) if self._model.decodes_in_batches else seq].append(seq)
        results += map(self._prefill, alike.values())
        self._batches = [(seqs, cache) for seqs, _, cache in results]
        by_sequence = {seq: row for seqs, logits, _ in results for seq, row in zip(seqs, logits, strict=True)}
        return torch.stack([by_sequence[seq] for seq in batch.ready]) if results else torch.empty(0, 0)

    def _decode(
        self, seqs: list[Sequence], cache: Any, kept_rows: list[int] | None
    ) -> tuple[list[Sequence], Tensor, Any]:
        if kept_rows:
            cache.reorder_cache(self._tensor(kept_rows))
        logits, cache = self._model.extend(self._tensor([seq.tokens[-1:] for seq in seqs]), cache)
        return seqs, logits, cache

    def _prefill(self, seqs: list[Sequence]) -> tuple[list[Sequence], Tensor, Any]:
        """Equal prompts run once."""
        for seq in seqs:
            if unscored := seq.unscored:
                hidden = self._model(self._tensor(seq.tokens), self._tensor(range(len(seq.tokens))), None)
                targets = [(seq, seq.tokens[position + 1]) for position in unscored]
                _add_prompt_logprobs(self._model, hidden[unscored.start : unscored.stop], targets)
        prompts: dict[tuple[int, ...], int] = {}
        rows = self._tensor([prompts.setdefault(tuple(seq.tokens), len(prompts)) for seq in seqs])
        logits, cache = self._model.extend(self._tensor(list(prompts)))
        if len(prompts) < len(seqs):
            cache.reorder_cache(rows)
        return seqs, logits[rows], cache

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self._model.device)


def _sample(logits: Tensor, batch: ScheduledBatch) -> list[Sampled]:
    return sampling.sample(logits, batch.ready) if batch.ready else []


def _decode_by_graph(graphs: CudaGraphs, batch: ScheduledBatch, images: ImageInputs | None) -> list[Sampled]:
    """A sequence that needs more than the graph's draw is drawn again from the logits, with the same random number."""
    uniforms = sampling.next_uniforms(batch.ready)
    logits, draws = graphs(batch, uniforms, None if images is None or images.positions is None else images.positions[0])
    sampled = dict(enumerate([] if draws is None else sampling.downloaded(draws[: len(uniforms)])))
    if again := [index for index, seq in enumerate(batch.ready) if draws is None or sampling.needs_logits(seq)]:
        rows, seqs = [batch.ready_indices[index] for index in again], [batch.ready[index] for index in again]
        sampled.update(zip(again, sampling.sample(logits[rows], seqs, uniforms[again]), strict=True))
    return list(sampled.values())


def _add_prompt_logprobs(model: Model, hidden: Tensor, targets: list[tuple[Sequence, int]]) -> None:
    """`hidden[i]` predicts the token in `targets[i]`. Append its log-probability and rank to that sequence."""
    for start in range(0, len(targets), LOGITS_CHUNK):
        chunk = targets[start : start + LOGITS_CHUNK]
        logprobs = model.logits(hidden[start : start + LOGITS_CHUNK]).log_softmax(-1)
        actual = logprobs.gather(1, torch.tensor([[token] for _, token in chunk], device=logprobs.device))
        if not actual.isfinite().all():
            raise RunError("The model's logits are not finite.")
        ranks = (logprobs >= actual).count_nonzero(-1).tolist()
        count = min(max(seq.params.prompt_logprobs or 0 for seq, _ in chunk), logprobs.shape[1])
        values, tokens = (part.tolist() for part in logprobs.topk(count))
        for row, ((seq, token), (logprob,)) in enumerate(zip(chunk, actual.tolist(), strict=True)):
            places = range(min(seq.params.prompt_logprobs or 0, count))
            top_logprobs = {tokens[row][place]: Ranked(values[row][place], place + 1) for place in places}
            seq.completion.prompt_logprobs.append({token: Ranked(logprob, ranks[row])} | top_logprobs)
