import pytest
import torch

from tests.contract import FLOATS, assert_accurate, assert_survives_bad_arguments, scattered
from torch_ops._core.checks import accumulator_dtype
from torch_ops.ops.product import multiply_into, operand_dtype, product

# Few rows, odd depths, several blocks of rows, depth and columns, and sizes that threads share in each way.
SIZES = [
    (1, 37, 70),
    (5, 33, 1),
    (11, 70, 19),
    (101, 67, 531),
    (200, 530, 64),
    (7, 9, 20_001),
    (3, 0, 4),
    (3, 4, 0),
]


def layouts(matrix):
    return matrix, matrix.mT.contiguous().mT, scattered(matrix)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_sums_are_never_rounded_to_a_half(device, dtype):
    for m, n, k in SIZES:
        a, b = torch.randn(m, k).to(device, dtype), torch.randn(k, n).to(device, dtype)
        expected = a.double() @ b.double()
        for left in layouts(a):
            for right in layouts(b):
                result = product(left, right, dtype)
                assert result.dtype == accumulator_dtype(dtype)
                assert_accurate(result, expected)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(3, 5), (9, 3, 5), (2, 130, 150)], ids=str)
def test_adds_mixed_dtypes_to_any_layout(device, shape):
    a = torch.randn(*shape[:-1], 61, device=device).bfloat16()
    b = torch.randn(*shape[:-2], 61, shape[-1], device=device).bfloat16()
    start = torch.randn(shape, device=device)
    for out, left, right in zip(layouts(start.clone()), layouts(a.float()), layouts(b)):
        multiply_into(out, left, right, torch.bfloat16, add=True)
        assert_accurate(out, start + a.double() @ b.double())


@pytest.mark.kernels
def test_nan_stays_in_its_row_at_an_odd_depth(device):
    a = torch.ones(20, 7, device=device, dtype=torch.bfloat16)
    a[3] = torch.nan
    result = product(a, a.new_ones(7, 40), torch.bfloat16)
    assert result.isnan().any(1).nonzero().tolist() == [[3]]


def test_gradients(device):
    a, b = (
        torch.randn(size, dtype=torch.float64, device=device, requires_grad=True)
        for size in [(2, 3, 4), (2, 4, 5)]
    )
    assert torch.autograd.gradcheck(product, (a, b, torch.float64), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(product, (a, b, torch.float64))


def test_autocast_chooses_the_operands():
    single, double = torch.ones(1), torch.ones(1).double()
    assert operand_dtype(single, single) == torch.float32
    with torch.autocast("cpu", torch.float16):
        assert (operand_dtype(single, single), operand_dtype(double, double)) == (
            torch.float16,
            torch.float64,
        )


@pytest.mark.kernels
def test_survives_bad_arguments_through_torch_ops():
    assert_survives_bad_arguments(lambda: product(torch.ones(4, 6), torch.ones(6, 2), torch.float32))
