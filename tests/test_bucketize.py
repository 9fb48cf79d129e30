import bisect
import itertools
import math

import numpy as np
import pytest
import torch

from tests import golden_files
from tests.contract import ModuleContract, OperatorContract, assert_identical, scattered
from torch_ops import BatchBucketize, batch_bucketize
from torch_ops.ops.batch_bucketize import NUMBERS

INF, NAN = math.inf, math.nan


def bucketize_lists(feature, lists, indices=None, dtype=None):
    """The function, on one list or tensor of boundaries per column."""
    boundaries = torch.cat([torch.as_tensor(part, dtype=dtype) for part in lists])
    indices = torch.arange(len(lists)) if indices is None else indices
    lengths = torch.tensor([len(part) for part in lists])
    return batch_bucketize(feature, *(tensor.to(feature.device) for tensor in (indices, boundaries, lengths)))


def awkward_values(dtype, count, nan=False):
    """Many ties, and the ends of the type."""
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        special = [-INF, INF, 0.0, -0.0, limits.min, limits.max, limits.tiny / 4, *[NAN] * nan]
        pool = torch.cat([torch.tensor(special * 4, dtype=dtype), (torch.randn(200) * 9).to(dtype)])
    else:
        limits = torch.iinfo(dtype)
        special = torch.tensor([limits.min, limits.min + 1, limits.max - 1, limits.max] * 4, dtype=dtype)
        pool = torch.cat([special, torch.randint(max(limits.min, -100), 100, (200,), dtype=dtype)])
    return pool[torch.randint(len(pool), (count,))]


class TestFunction(OperatorContract):
    per_example = autocast = ("feature",)
    inductor = True

    def arguments(self, examples, dtype):
        return dict(
            feature=torch.randn(examples, 4).to(dtype),
            indices=torch.tensor([3, 0, 1, 0], dtype=torch.int32),
            boundaries=torch.tensor([-1, 0, 0.5, -0.25, 0.25, 0.25, 9]).to(dtype),
            lengths=torch.tensor([3, 1, 0, 3]),
        )

    def call(self, **arguments):
        return batch_bucketize(**arguments)


class TestModule(ModuleContract):
    repr_shows = "columns=3"
    ships = True

    def build(self, **factory):
        lists = [torch.randn(torch.randint(1, 9, ()), dtype=torch.float64).sort().values for _ in range(3)]
        return BatchBucketize(lists, torch.randperm(4)[:3], **factory)

    def inputs(self, dtype):
        return (torch.randn(9, 4).to(dtype),)


@pytest.mark.kernels
@pytest.mark.parametrize("name", golden_files.names("caffe2_bucketize_*"))
def test_golden(device, name):
    is_refused = name.endswith(("nan_boundaries", "unsorted_boundaries"))
    case = golden_files.load(name, "cpu" if is_refused else device)
    arguments = [case[key] for key in ("input", "indices", "boundaries", "lengths")]
    lists = case["boundaries"].split(case["lengths"].tolist()) if len(case["lengths"]) else []
    calls = (
        lambda: batch_bucketize(*arguments),
        lambda: BatchBucketize(lists, case["indices"], device=case["input"].device)(case["input"]),
    )
    for call in calls:
        if is_refused:
            with pytest.raises(ValueError, match="sorted and free of NaN"):
                call()
        else:
            assert_identical(call(), case["output"])


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_equals_torch_bucketize(device, dtype):
    # The lengths reach every kind of level in the vector search, and the shapes whole and partial tiles.
    lengths = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, 63, 64, 100, 128, 255, 256, 600, 1100]
    for rows, count in [(1, 19), (7, 3), (9, 1), (67, 19), (130, 35)]:
        lists = [awkward_values(dtype, lengths[(f + rows) % 19]).sort().values for f in range(count)]
        feature = awkward_values(dtype, rows * (count + 2), nan=True).view(rows, -1)
        for indices, layout in [
            (torch.arange(count) + 1, torch.clone),
            (torch.randint(count + 2, (count,)), scattered),
        ]:
            columns = feature.t()[indices]
            expected = [torch.bucketize(*pair, out_int32=True) for pair in zip(columns, lists)]
            actual = bucketize_lists(layout(feature.to(device)), lists, indices)
            assert_identical(actual.cpu(), torch.stack(expected, 1))


def test_threads_share_a_large_batch(device):
    table, feature = torch.randn(50, 40).sort().values, torch.randn(3001, 50)
    expected = torch.searchsorted(table, feature.t().contiguous(), out_int32=True).t()
    assert_identical(BatchBucketize(table, device=device)(feature.to(device)).cpu(), expected)


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [2, 70])
def test_one_long_list_among_short_ones(device, rows):
    lists = [awkward_values(torch.float32, length).sort().values for length in (2, 0, 3000, 1, 5, 2, 2)]
    feature = awkward_values(torch.float32, rows * 7, nan=True).view(7, rows)
    expected = torch.stack([torch.bucketize(*pair, out_int32=True) for pair in zip(feature, lists)], 1)
    assert_identical(bucketize_lists(feature.t().to(device), lists).cpu(), expected)


@pytest.mark.kernels
@pytest.mark.parametrize("real", [torch.float32, torch.float64, torch.float16], ids=str)
def test_integers_and_reals_are_compared_exactly(device, real):
    centres = (0, 2**11, 2**24, -(2**24), 2**53, -(2**53), 1_700_000_000 * 10**9)
    integers = sorted([c + step for c in centres for step in range(-3, 4)] + [-(2**63), 2**63 - 1])
    reals = torch.tensor([*map(float, integers), -INF, INF, -1e30, 1e30, 0.5, -0.5], dtype=torch.float64)
    pair = (torch.tensor(integers), reals.to(real).sort().values)
    for feature, boundaries in (pair, pair[::-1]):
        # Python compares an int with a float exactly.
        expected = [[bisect.bisect_left(boundaries.tolist(), value)] for value in feature.tolist()]
        for rows in (len(feature), 3):
            assert bucketize_lists(feature[:rows, None].to(device), [boundaries]).tolist() == expected[:rows]
        one_row = bucketize_lists(feature[None].to(device), [boundaries] * len(feature))
        assert one_row.t().tolist() == expected


def test_real_boundaries_round_to_the_feature_but_not_below_float32(device):
    module = BatchBucketize([[0.1], [0.7]], device=device)
    for dtype in (torch.float32, torch.float64):
        on = torch.tensor([0.1, 0.7], dtype=dtype, device=device)
        assert module(on).tolist() == [0, 0]
        assert module(on.nextafter(on + 1)).tolist() == [1, 1]
    # In bfloat16, 0.1 is 0.10009765625 and 0.7 is 0.69921875.
    assert module(torch.tensor([0.1, 0.7], dtype=torch.bfloat16, device=device)).tolist() == [1, 0]


def test_timestamps_survive_the_module(device):
    moment = 1_700_000_000_000_000_001
    module = BatchBucketize([[moment], []], device=device).half()
    feature = torch.tensor([[moment, 0], [moment + 1, 0]], device=device)
    assert module(feature).tolist() == [[0, 0], [1, 0]]
    with pytest.raises(ValueError, match="float64 cannot hold"):
        BatchBucketize([[moment], [0.5]])


def test_closed_side_and_nan(device):
    module = BatchBucketize([[1, 3], [10]], device=device)
    assert module(torch.tensor([[3.0, 10.0]], device=device)).tolist() == [[1, 0]]
    assert module.num_buckets.tolist() == [3, 2]
    feature = torch.tensor([[NAN], [-INF], [INF]], device=device)
    assert bucketize_lists(feature, [[1.0, 3.0]]).tolist() == [[2], [0], [2]]


@pytest.mark.parametrize("shape", [(3,), (2, 5, 3), (2, 0, 3)])
def test_leading_dimensions(device, shape):
    module, feature = BatchBucketize([[0], [-1, 1]], [2, 0], device=device), torch.randn(shape, device=device)
    assert_identical(module(feature), module(feature.view(-1, 3)).view(*shape[:-1], 2))


def test_result_has_no_gradient(device):
    feature = torch.randn(3, 1, device=device, requires_grad=True)
    assert not bucketize_lists(feature, [torch.zeros(1, requires_grad=True)]).requires_grad


def test_vmap_over_boundaries(device):
    feature, tables = torch.randn(6, 1, device=device), torch.randn(3, 5, device=device).sort().values
    mapped = torch.func.vmap(lambda table: bucketize_lists(feature, [table]))(tables)
    assert_identical(mapped, torch.stack([bucketize_lists(feature, [table]) for table in tables]))


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [0, 2])
@pytest.mark.parametrize(
    ("indices", "boundaries", "lengths", "error", "message"),
    [
        ([0, 2], [1, 2], [1, 1], IndexError, r"indices must be in \[0, 2\), got 2"),
        ([-1, 0], [1, 2], [1, 1], IndexError, "indices .* got -1"),
        ([0, 1], [1, 2], [-1, 3], ValueError, r"lengths must be in \[0"),
        ([0, 1], [1, 2], [1, 2], ValueError, "lengths must add up"),
        ([0, 1], [1, 2], [1, 0], ValueError, "lengths must add up"),
        ([], [1, 2], [], ValueError, "lengths must add up"),
        ([0, 1], [1, 2], [2], ValueError, "lengths must have shape"),
        ([0], [[1, 2]], [2], ValueError, "boundaries must have one dimension"),
        ([0, 1], [1, NAN], [1, 1], ValueError, "free of NaN"),
        ([0, 1], [5, *range(40), 0], [1, 41], ValueError, "sorted"),
    ],
)
def test_bad_lists(cpu, rows, indices, boundaries, lengths, error, message):
    indices, lengths = (torch.tensor(values, dtype=torch.int64) for values in (indices, lengths))
    with pytest.raises(error, match=message):
        batch_bucketize(torch.zeros(rows, 2), indices, torch.tensor(boundaries), lengths)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: BatchBucketize([1.0, 2.0]), ValueError, "one list per column"),
        (lambda: BatchBucketize(3), TypeError, "boundaries"),
        (lambda: BatchBucketize([["a"]]), TypeError, r"boundaries\[0\]"),
        (lambda: BatchBucketize([[1]], [0, 1]), ValueError, "indices"),
        (lambda: BatchBucketize([[1]], [0.5]), TypeError, "indices"),
        (lambda: BatchBucketize([[1]], [-1]), IndexError, "indices"),
        (lambda: BatchBucketize([[1]])(torch.tensor(1.0)), ValueError, "feature"),
        (lambda: BatchBucketize.from_quantiles(np.zeros(5), 2), ValueError, "data"),
        (lambda: BatchBucketize.from_quantiles([["a"]], 2), TypeError, "data"),
        (lambda: BatchBucketize.from_quantiles(np.zeros((5, 1)), 0), ValueError, "num_buckets"),
        (lambda: BatchBucketize.from_quantiles(np.zeros((5, 1)), 2, [1]), IndexError, "indices"),
    ],
)
def test_bad_modules(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_state_dict_restores_other_lengths_and_types():
    module, saved = BatchBucketize([[0.5]]), BatchBucketize([[2**60 + 1], [1, 2]], [1, 0])
    module.load_state_dict(saved.state_dict())
    assert_identical(module.state_dict(), saved.state_dict())


def test_a_refused_checkpoint_changes_nothing():
    module = BatchBucketize([[1.0, 2.0]])
    state = BatchBucketize([[1.0, 2.0, 3.0]]).state_dict()
    state["boundaries"] = state["boundaries"].flip(0)
    with pytest.raises(ValueError, match="sorted"):
        module.load_state_dict(state)
    assert module.boundaries.tolist() == [1, 2]


def test_quantiles_fill_buckets_evenly_and_skip_nan():
    data = torch.randn(1200, 3, dtype=torch.float64).exp()
    data[:200, 2] = NAN
    module = BatchBucketize.from_quantiles(data, 8, [2, 0])
    assert module(data[200:])[:, 0].bincount().tolist() == [125] * 8
    assert module(data)[:, 1].bincount().tolist() == [150] * 8
    for same in (data.numpy(), data.tolist(), data.view(30, 40, 3), np.ma.masked_invalid(data.numpy())):
        assert_identical(BatchBucketize.from_quantiles(same, 8, [2, 0]).state_dict(), module.state_dict())


def test_a_mostly_constant_column_keeps_its_buckets():
    data = torch.tensor([0.0] * 8 + [1, 2])[:, None]
    assert BatchBucketize.from_quantiles(data, 3)(data).flatten().tolist() == [0] * 8 + [1, 2]
    data = torch.cat([torch.zeros(9000), torch.arange(1.0, 701)])[:, None]
    assert BatchBucketize.from_quantiles(data, 8)(data).flatten().bincount().tolist() == [9000] + [100] * 7


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8], ids=str)
def test_quantiles_give_every_bucket_that_the_values_allow(dtype):
    for distinct, num_buckets in itertools.product((1, 2, 5, 9, 40), (1, 2, 5, 8, 32)):
        counts = (torch.randn(distinct) * 2).exp().long() + 1
        data = torch.arange(distinct).repeat_interleave(counts).to(dtype)[:, None]
        module = BatchBucketize.from_quantiles(data, num_buckets)
        assert module.num_buckets.item() == len(module(data).unique()) == min(distinct, num_buckets)


def test_quantiles_of_empty_and_infinite_columns():
    data = torch.tensor([[NAN, -INF], [NAN, 1], [NAN, 2], [NAN, INF]])
    module = BatchBucketize.from_quantiles(data, 4)
    assert module(data).tolist() == [[0, 0], [0, 1], [0, 2], [0, 3]]
    assert BatchBucketize.from_quantiles(data[:0], 4).num_buckets.tolist() == [1, 1]


def test_quantiles_of_more_rows_than_torch_quantile_takes():
    data = torch.arange(2**24 + 2, dtype=torch.int32)[:, None]
    assert BatchBucketize.from_quantiles(data, 2).boundaries.tolist() == [2**23]
