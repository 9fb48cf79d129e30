"""Bucketing and bucket embeddings against a batched `searchsorted`, and quantiles against NumPy's."""

import functools
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ops import BatchBucketize, BucketEmbedding, batch_bucketize, use_backend

from .harness import Call, Settings, compare, eager_and_compiled, wanted

# (rows, columns, buckets), with the target on a CPU and on a GPU.
TARGETS = {(64, 16, 16): (2, None), (4096, 64, 32): (12, 2), (65536, 128, 256): (12, 2)}
ODD_SHAPES = [(1, 7, 50), (1, 128, 256), (7, 300, 1024), (300, 50, 7), (100_000, 1, 50), (100_000, 7, 1024)]


def plain_buckets(feature: Tensor, indices: Tensor, table: Tensor) -> Tensor:
    """`table` is (lists, boundaries)."""
    by_column = feature.t().index_select(0, indices)
    return torch.searchsorted(table, by_column, out_int32=True).t().contiguous()


def plain_embedding(
    feature: Tensor, indices: Tensor, table: Tensor, offsets: Tensor, weight: Tensor
) -> Tensor:
    return F.embedding(plain_buckets(feature, indices, table) + offsets, weight)


def plain_interpolation(
    feature: Tensor, indices: Tensor, table: Tensor, offsets: Tensor, weight: Tensor
) -> Tensor:
    by_column = feature.t().index_select(0, indices)
    upper = torch.searchsorted(table, by_column).clamp(1, table.shape[1] - 1)
    low, high = table.gather(1, upper - 1), table.gather(1, upper)
    share = ((by_column - low) / (high - low)).clamp(0, 1).t()[..., None].to(weight.dtype)
    ids = upper.t() + offsets
    return torch.lerp(F.embedding(ids - 1, weight), F.embedding(ids, weight), share)


def problem(rows: int, columns: int, buckets: int) -> tuple[Tensor, Tensor, Tensor]:
    """Normal features, and for each column boundaries near its quantiles."""
    levels = (torch.arange(1, buckets) + torch.rand(columns, buckets - 1) / 2) / buckets
    table = torch.special.ndtri(levels).to(
        Settings.device, torch.promote_types(Settings.dtype, torch.float32)
    )
    feature = torch.randn(rows, columns, device=Settings.device, dtype=Settings.dtype)
    return feature, torch.arange(columns, device=Settings.device), table


def time_search(shape: tuple[int, int, int], target: float | None = None, form: str = "module") -> None:
    name = f"{form} {'x'.join(map(str, shape))}"
    if not wanted(name):
        return
    feature, indices, table = problem(*shape)
    if form == "shuffled columns":
        indices = indices[torch.randperm(len(indices))]
    elif form == "transposed":
        feature = feature.t().contiguous().t()
    ours: Call = functools.partial(BatchBucketize(table, indices), feature)
    if form == "function":
        lengths = torch.full_like(indices, table.shape[1])
        ours = functools.partial(batch_bucketize, feature, indices, table.flatten(), lengths)
    baselines = eager_and_compiled(plain_buckets, lambda run: lambda: run(feature, indices, table))
    with use_backend("aten" if form == "ATen" else "auto"):
        assert torch.equal(ours(), baselines["eager"]())
        compare(name, ours, baselines, target)


def time_embedding(shape: tuple[int, int, int], width: int, form: str, target: float | None = None) -> None:
    name = f"embedding {form} {'x'.join(map(str, shape))}, width {width}"
    if not wanted(name):
        return
    feature, indices, table = problem(*shape)
    interpolate = "interpolated" in form
    module = BucketEmbedding(BatchBucketize(table), width, interpolate=interpolate, dtype=Settings.dtype)
    weight, offsets = module.weight, module.offsets[:-1].int()
    upstream = torch.randn(*feature.shape, width, device=Settings.device, dtype=Settings.dtype)

    def step(forward: Callable[[], Tensor]) -> Call:
        if "inference" in form:
            return torch.no_grad()(forward)
        return lambda: torch.autograd.grad(forward(), weight, upstream)[0]

    ours = step(lambda: module(feature))
    baselines = eager_and_compiled(
        plain_interpolation if interpolate else plain_embedding,
        lambda run: step(lambda: run(feature, indices, table, offsets, weight)),
    )
    with use_backend("aten" if "ATen" in form else "auto"):
        expected = baselines["eager"]()
        # PyTorch sums a half table's gradient in half precision.
        error = 0.2 if weight.element_size() == 2 else 1e-4
        assert (ours() - expected).norm() <= error * expected.norm()
        compare(name, ours, baselines, target)


def time_quantiles(name: str, make: Callable[[], Tensor], target: float | None = None) -> None:
    if wanted(name):
        data, levels = make().numpy(), np.arange(1, 32) / 32
        baseline = functools.partial(np.nanquantile, data, levels, axis=0)
        ours = functools.partial(BatchBucketize.from_quantiles, data, 32)
        if target:
            assert np.allclose(ours().boundaries.view(16, 31).t(), baseline(), atol=1e-3)
        compare(name, ours, {"nanquantile": baseline}, target)


def main() -> None:
    small, middle, _ = TARGETS
    for shape, targets in TARGETS.items():
        target = targets[Settings.device != "cpu"]
        time_search(shape, target)
        time_search(shape, None if shape == small else target, "function")
    for shape in ODD_SHAPES:
        time_search(shape)
        time_search(shape, form="function")
    for form in ("shuffled columns", "transposed"):
        time_search(middle, form=form)
    for shape in (small, middle):
        time_search(shape, form="ATen")

    time_embedding(middle, 16, "training", 2)
    for shape, width in ((middle, 1), (middle, 50), (small, 16), ((1, 7, 50), 300)):
        time_embedding(shape, width, "training")
    for form in ("inference", "interpolated training", "interpolated inference", "ATen", "interpolated ATen"):
        for shape in (small, middle):
            time_embedding(shape, 16, form)

    time_quantiles("quantiles 1000000x16", lambda: torch.randn(1_000_000, 16), 1)
    time_quantiles("quantiles 1000000x16, half zeros", lambda: torch.randn(1_000_000, 16).relu())
