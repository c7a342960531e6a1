"""The cost of a decode pass on CUDA. The meta device runs what a graph would hold, so each kernel is counted."""

import pytest

from tests.gpu.meta import Operations, engine_of, step

pytest.importorskip("triton")
from strop.model.kernels.triton import attention, norm, rope, sampling, swiglu


def counted_step(engine, monkeypatch):
    operations = Operations()
    for module in (attention, norm, rope, sampling, swiglu):
        monkeypatch.setattr(module, "launch", operations.launch)
    step(engine, operations)
    return operations


def test_a_decode_pass_of_qwen3_takes_400_launches_one_upload_and_one_download(monkeypatch):
    engine = engine_of("Qwen3-0.6B", [range(first, first + 30) for first in range(6) for _ in range(4)])
    prefill, joining, decode = (counted_step(engine, monkeypatch) for _ in range(3))
    assert len(prefill.uploads) > 2
    assert len(joining.uploads) == 2  # the second has the rows of the slot table
    assert decode.launches.count("_cache_attention") == 28 and decode.launches.count("aten.mm.default") == 28 * 7
    assert decode.launches[-3:] == ["aten.mm.dtype", "_block_sums", "_draw"]
    assert len(decode.launches) <= 400
    assert decode.uploads == [32 * 9 * 8] and decode.downloads == [24 * 2 * 8]  # 24 sequences, padded to 32
