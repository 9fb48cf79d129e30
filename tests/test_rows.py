import pytest
import torch

from tests.contract import assert_accurate
from torch_ops.ops.rows import row_logits, table_gradient, weighted_row_sums

SHAPES = [(1, 1, 1, 1), (3, 0, 4, 5), (9, 5, 7, 3), (4, 37, 50, 90), (70, 3, 129, 2), (2, 9, 300, 5000)]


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
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_logits_and_row_sums_equal_indexing(device, shape):
    input, ids, weights = (tensor.to(device) for tensor in draw_terms(*shape))
    weight, bias = torch.randn(shape[3], shape[2], device=device), torch.randn(shape[3], device=device)
    rows = weight.double()[ids] * (ids >= 0)[..., None]
    assert_accurate(weighted_row_sums(weight, ids, weights), (rows * weights[..., None]).sum(1))
    logits = (rows * input[:, None]).sum(2) + bias[ids] * (ids >= 0)
    assert_accurate(row_logits(input, ids, weight, bias, True, False), logits)
