import pytest
import torch

import torch_ops
from tests.contract import FLOATS, assert_accurate, assert_survives_bad_arguments, scattered
from torch_ops.ops.rows import ragged_table_gradient, row_logits, table_gradient, weighted_row_sums

SHAPES = [(1, 1, 1, 1), (3, 0, 4, 5), (9, 5, 7, 3), (4, 37, 50, 90), (70, 3, 129, 2), (2, 9, 300, 5000)]
# Rows of 1, 2, 16 and 34 packs of 16 bytes, in float32.
SHAPES += [(5, 40, 4, 9), (6, 3, 8, 300), (3, 21, 64, 700), (2, 33, 136, 4)]


def draw_terms(examples, width, features, rows):
    ids = torch.randint(-1, rows, (examples, width))
    return torch.randn(examples, features), ids, torch.randn(examples, width)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("sparse", [False, True])
def test_table_gradient_equals_a_loop(device, shape, sparse):
    sources, ids, weights = draw_terms(*shape)
    weight, bias = torch.zeros(shape[3], shape[2]).double(), torch.zeros(shape[3]).double()
    for n, j in (ids >= 0).nonzero():
        weight[ids[n, j]] += weights[n, j].double() * sources[n]
        bias[ids[n, j]] += weights[n, j]
    terms = (tensor.to(device) for tensor in (sources, ids, weights))
    for actual, expected in zip(table_gradient(*terms, shape[3], torch.float32, 1, sparse), (weight, bias)):
        assert_accurate(actual, expected)
        assert actual.is_sparse == sparse
        assert not sparse or actual._indices()[0].tolist() == ids[ids >= 0].unique().tolist()


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("terms", "features", "rows"), [(0, 3, 4), (3, 2, 2), (50, 5, 7), (2500, 8, 70000), (2100, 1, 3)]
)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_ragged_gradient_equals_index_add(device, terms, features, rows, dtype):
    """Most ids are padding or one hot row, so sums cross chunks, and the sort has several tiles and passes."""
    sources, source_rows = torch.randn(11, features).to(dtype), torch.randint(11, (terms,))
    ids = torch.randint(rows, (terms,)).where(torch.rand(terms) < 0.4, torch.randint(-1, 1, (terms,)))
    weights = torch.randn(terms, dtype=torch.promote_types(dtype, torch.float32))
    addends = sources.double()[source_rows] * (weights * (ids >= 0))[:, None]
    expected = torch.zeros(rows, features).double().index_add_(0, ids.clamp(min=0), addends)
    arguments = [scattered(tensor.to(device)) for tensor in (sources, ids, source_rows, weights)]
    unweighted = ragged_table_gradient(*arguments[:3], None, rows=rows, dtype=dtype, sparse=False)
    addends = sources.double()[source_rows] * (ids >= 0)[:, None]
    assert_accurate(unweighted, torch.zeros_like(expected).index_add_(0, ids.clamp(min=0), addends))
    for sparse in (False, True):
        actual = ragged_table_gradient(*arguments, rows=rows, dtype=dtype, sparse=sparse)
        assert_accurate(actual, expected)
    assert actual._indices()[0].tolist() == ids[ids >= 0].unique().tolist()


def test_gradient_of_enough_terms_for_several_threads_and_long_chunks(device):
    sources, ids, weights = (tensor.to(device) for tensor in draw_terms(3000, 25, 32, 5000))
    addends = (sources[:, None] * (weights * (ids >= 0))[..., None]).flatten(0, 1).double()
    expected = addends.new_zeros(5000, 32).index_add_(0, ids.flatten().clamp(min=0), addends)
    for sparse in (False, True):
        actual, _ = table_gradient(sources, ids, weights, 5000, torch.float32, bias_dim=0, sparse=sparse)
        assert_accurate(actual, expected)


@pytest.mark.kernels
def test_ragged_gradient_survives_bad_arguments():
    arguments = torch.ones(3, 4), torch.tensor([5, -1, 0, 5]), torch.tensor([0, 0, 2, 2]), torch.ones(4)
    assert_survives_bad_arguments(lambda: ragged_table_gradient(*arguments, 6, torch.float32, sparse=True))


@pytest.mark.kernels
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_logits_and_row_sums_equal_indexing(device, shape, dtype):
    input, ids, weights = (tensor.to(device) for tensor in draw_terms(*shape))
    weight, bias = torch.randn(shape[3], shape[2], device=device), torch.randn(shape[3], device=device)
    weight, bias, input = weight.to(dtype), bias.to(dtype), input.to(dtype)
    weights = weights.to(torch.promote_types(dtype, torch.float32))
    rows = weight.double()[ids] * (ids >= 0)[..., None]
    assert_accurate(weighted_row_sums(weight, ids, weights), (rows * weights[..., None]).sum(1))
    logits = (rows * input[:, None]).sum(2) + bias[ids] * (ids >= 0)
    assert_accurate(row_logits(input, ids, weight, bias, may_be_absent=True, sparse=False), logits)


def test_recycled_memory_goes_only_to_one_gradient_at_a_time():
    def gradient(value):
        sources, ids = torch.full((3000, 64), value), torch.arange(3000)[:, None]
        return table_gradient(sources, ids, None, 3000, torch.float32, bias_dim=0, sparse=True)[0]

    with torch_ops.use_backend("native"):
        values, freed = gradient(1.0)._values(), gradient(2.0)._values().data_ptr()
        second, third = gradient(3.0), gradient(4.0)
    assert second._values().data_ptr() == freed
    second += third
    assert [each.unique().tolist() for each in (values, second._values(), third._values())] == [[1], [7], [4]]
