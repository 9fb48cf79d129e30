"""Pins what one step asks of a GPU, from the emulator. `python -m benchmarks launches` lists each launch."""

import pytest
import torch

from benchmarks.bench_launches import emulated_step
from benchmarks.gpu_work import compiled_kernels, work_of
from benchmarks.steps import STEPS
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
    "in-batch negatives": (37, 2),  # The second reads a tensor that is on the host.
    "SampledSigmoid": (20, 1),
    "sampled_logits": (9, 1),
    "FullSoftmax": (87, 0),
    "linear_log_probs": (158, 0),
    "tree log_prob": (3, 0),
    "tree topk": (1, 1),
    "tree rank": (27, 0),
    "tree sample": (2, 0),
    "softmax log_prob": (3, 0),
    "softmax topk": (17, 0),
    "softmax rank": (35, 0),
    "softmax sample": (65, 0),
    "TopKIndex": (11, 0),
    "BatchBucketize": (1, 0),
    "BucketEmbedding": (19, 0),
    "GRU": (13, 0),
    "GRUCell": (19, 0),
    "GRUUnit": (18, 0),
}


@pytest.mark.kernels
@on_the_emulator
@pytest.mark.parametrize("name", STEPS)
def test_launches_and_waits(name):
    work = work_of(emulated_step(name, *SHAPE))
    most_launches, waits = COUNTS[name]
    assert most_launches // 2 < len(work.launches) + len(work.aten_calls) <= most_launches, work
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
