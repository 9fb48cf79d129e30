"""Pins what one step asks of a GPU, from the emulator. `python -m benchmarks launches` lists each launch."""

import pytest
import torch

from benchmarks.bench_launches import STEPS
from benchmarks.gpu_work import compiled_kernels, work_of
from tests import instrumented
from torch_ops._build import compilers, recipes

on_the_emulator = pytest.mark.skipif(instrumented.KIND != "emulated", reason="counts the emulator's launches")
# The most launches and ATen calls together, and the waits. The shape takes three passes of a sort of two tiles.
SHAPE = (64, 4, 70_000)
COUNTS = {
    "tree": (14, 1),
    "NCE, 20 negatives each": (16, 1),
    "shared negatives": (19, 1),
    "shared negatives, clipping, AdamW": (29, 1),
    "dense tree, clipping, AdamW": (25, 0),
    "nn.Embedding, clipping, Adagrad": (21, 0),
    "EmbeddingBags, clipping, Adagrad": (22, 1),
    "FullSoftmax on V / 100": (87, 0),
    "BucketEmbedding": (19, 0),
    "GRU, 8 steps": (13, 0),
}


@pytest.mark.kernels
@on_the_emulator
@pytest.mark.parametrize("name", STEPS)
def test_launches_and_waits(name):
    work = work_of(STEPS[name](*SHAPE))
    most_launches, waits = COUNTS[name]
    assert 0 < len(work.launches) <= most_launches - len(work.aten_calls), work
    assert len(work.waits) == waits, work
    assert sum(launch.kernel == "number_rows_kernel" for launch in work.launches) <= 1, "it sorts twice"


@pytest.mark.kernels
@on_the_emulator
def test_hidden_launches_and_waits_are_counted():
    values = torch.ones(3)
    work = work_of(lambda: (values.t().double(), values[values > 0], bool(values[0]), torch.empty(1)))
    assert work == ([], ["to", "gt"], ["index", "is_nonzero"])


def test_the_row_engine_loads_16_bytes_and_spills_nothing():
    try:
        compilers.find_nvcc()
    except compilers.BuildError as error:
        pytest.skip(str(error))
    kernels = compiled_kernels([recipes.CSRC / "cuda" / f"{name}.cu" for name in ("rows", "table_gradient")])
    assert not any(kernel.spilled_bytes for kernel in kernels.values())
    for dtype, pack in [("float", 4), ("__nv_bfloat16", 8)]:
        assert kernels[f"row_logits_kernel<{dtype}>"].load_bytes == 16
        assert kernels[f"sum_chunks_kernel<{dtype}, {pack}>"].load_bytes == 16
        assert kernels[f"sum_chunks_kernel<{dtype}, 1>"].load_bytes < 16
