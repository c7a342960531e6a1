"""CUDA graphs for decode steps, which avoid launching each kernel from Python."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strop.inference.engine import sampling
from strop.inference.engine.cache import KVCache, has_kernel
from strop.inference.engine.scheduler import ScheduledBatch
from strop.inference.engine.slot_table import SlotTable
from strop.inference.engine.torch_attention import power_of_two
from strop.model.decoder import Decoder
from strop.model.kernels import self_test
from strop.model.model import HeadAdapter, Model

MIN_BATCH_SIZE = 8


class Decoded(NamedTuple):
    """The logits of each token, and the sampling kernel's draw for each ready sequence. Both include padding."""

    logits: Tensor
    draws: Tensor | None  # None if that kernel cannot be used


def supports_cuda_graphs(model: Model) -> bool:
    """A graph needs static shapes, and only the Triton attention kernel has them for any sequence length."""
    if not isinstance(model, Decoder) or model.mixture or model.architecture.hybrid:
        return False
    layer: Any = model.blocks()[0]
    heads = model.config.num_attention_heads, model.config.num_key_value_heads
    return has_kernel(model.device, model.head.dtype, *heads, layer.self_attn.head_dim)


class CudaGraphs:
    """A graph for each batch size, which is padded to a power of two. It runs from the tokens to the next draws.

    A graph holds no pointer into the KV cache, so it outlives the cache and any update of the weights in place.
    """

    failed = False  # for the whole process, which may have several engines

    def __init__(self, model: Any, cache: KVCache) -> None:
        self._model, self._cache, self.table = model, cache, SlotTable(model.device)
        self._parameters = list(model.parameters())
        self._linears = [vars(each) for each in model.modules() if isinstance(each, torch.nn.Linear | HeadAdapter)]
        self._inputs: dict[int, Tensor] = {}  # these two are keyed by the padded batch size
        self._graphs: dict[int, tuple[Any, Decoded]] = {}
        self._captured_with: object = None

    def __call__(
        self, batch: ScheduledBatch, uniforms: NDArray[np.float64], rotary: NDArray[np.int64] | None = None
    ) -> Decoded:
        """For a batch with no prefill. The next call may overwrite the results.

        `rotary` has the tokens' rotary positions, if an image has shifted those.
        """
        size = self._upload(batch, uniforms, rotary)
        if (addresses := self._addresses()) != self._captured_with:
            self._captured_with, self._graphs = addresses, {}
        run = partial(self._run, self._inputs[size])
        if size not in self._graphs and not CudaGraphs.failed and not self._inputs[size].is_meta:
            CudaGraphs.failed = not self_test.passes(
                "A CUDA graph", self._model.head.dtype, partial(self._capture_and_compare, size, run)
            )
        if CudaGraphs.failed or size not in self._graphs:
            return run()
        graph, decoded = self._graphs[size]
        graph.replay()
        return decoded

    def _upload(self, batch: ScheduledBatch, uniforms: NDArray[np.float64], rotary: NDArray[np.int64] | None) -> int:
        """Copy a batch into the graph's input buffer. Padding is one-token sequences in the scratch slot."""
        paths, draws = [path for _, path in batch.spans], len(batch.ready)
        size = max(MIN_BATCH_SIZE, power_of_two(max(len(paths), draws)))
        inputs = np.zeros((9, size), dtype=np.int64)
        tokens, positions, slots, starts, entries, rows = inputs[:6]
        tokens[: len(paths)], positions[: len(paths)] = batch.tokens, [len(path) - 1 for path in paths]
        slots[: len(paths)] = [path[-1] for path in paths]
        self._cache.reserve(int(slots.max()) + 1)  # earlier passes have reserved the earlier slots
        slots[len(paths) :] = self._cache.scratch
        starts[:] = self.table.place(paths, size - len(paths))
        entries[:], rows[:draws] = starts + positions, batch.ready_indices
        inputs[6, : len(paths)] = positions[: len(paths)] if rotary is None else rotary
        inputs[7:, :draws].view(np.float64)[:] = list(map(sampling.temperature_of, batch.ready)), uniforms
        if size not in self._inputs:
            self._inputs[size] = self.table.entries.new_empty(inputs.shape)
        self._inputs[size].copy_(torch.from_numpy(inputs))
        return size

    def _addresses(self) -> object:
        """The addresses and constants baked into a graph. In-place weight updates do not change them."""
        adapters = {id(layer): layer["unmerged_lora"] for layer in self._linears if "unmerged_lora" in layer}
        return (
            [each.data_ptr() for each in (self.table.entries, *self._parameters)],
            {at: (down.data_ptr(), up.data_ptr(), len(down), scale) for at, (down, up, scale) in adapters.items()},
        )

    def _run(self, inputs: Tensor) -> Decoded:
        from strop.model.kernels.triton.sampling import draw

        tokens, positions, slots, starts, entries, rows, rotary = inputs[:7]
        self.table.entries.index_copy_(0, entries, slots)
        attend = partial(self._cache.attend, slots, (self.table.entries, starts, positions))
        logits = self._model.logits(self._model(tokens, rotary, attend))
        if not sampling.has_kernel(logits.device, logits.shape[1]):
            return Decoded(logits, None)
        return Decoded(logits, draw(logits, rows, *inputs[7:].view(torch.float64)))

    def _capture_and_compare(self, size: int, run: Callable[[], Decoded]) -> self_test.Pairs:
        """Running the batch again is harmless: it stores the same keys and values in the same slots."""
        pool = next((graph.pool() for graph, _ in self._graphs.values()), None)  # graphs can share memory
        graph, decoded, expected = _capture(run, self._model.device, pool)
        for output in decoded:
            if output is not None:
                output.fill_(torch.nan)
        graph.replay()
        self._graphs[size] = graph, decoded
        yield decoded.logits, expected.logits
        if decoded.draws is not None and expected.draws is not None:  # the last bit of a logit could change a token
            yield decoded.draws.isfinite(), expected.draws.isfinite()


def _capture(run: Callable[[], Decoded], device: torch.device, pool: Any) -> tuple[Any, Decoded, Decoded]:
    """Returns a graph of `run`, the graph's output tensors, and the result of `run` in eager mode."""
    graph, stream = torch.cuda.CUDAGraph(), _stream(device)
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            expected = run()  # cuBLAS initialises itself for each stream, which is not allowed during a capture
            # By default a capture fails if any other thread, such as NCCL's, calls CUDA meanwhile.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                return graph, run(), expected
    finally:
        torch.cuda.synchronize(device)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
