import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_ops
from tests.gradients import added_views, random_gradient, sharing_memory, sparse
from torch_ops import optim
from torch_ops.ops import summed_rows


@pytest.mark.kernels
def test_sums_repeated_rows_first(device):
    table, other = torch.zeros(2, device=device), torch.zeros(1, device=device)
    table.grad = grad = sparse([0, 0], [1, 2], table)
    other.grad = torch.tensor([4.0], device=device)
    assert optim.clip_grad_norm_([table, other], 1) == 5
    assert table.grad is grad and grad.is_sparse
    assert_close(torch.cat([grad.to_dense(), other.grad]).cpu(), torch.tensor([0.6, 0, 0.8]))


@pytest.mark.parametrize("norm_type", [1, 2, 3.5, "inf"])
@pytest.mark.parametrize("max_norm", [0.5, 1e4])
def test_equals_pytorch_on_dense_copies(device, norm_type, max_norm):
    params = [torch.zeros(9, 4, device=device) for _ in range(6)]
    for param, kind in zip(params, ["dense", "repeated", "sorted", "empty"]):
        param.grad = random_gradient(param, kind)
    params[4].grad = random_gradient(params[4], "dense").relu().to_sparse()
    twins = [param.clone() for param in params[:5]]
    for twin, param in zip(twins, params):
        twin.grad = param.grad.to_dense().clone()
    norm = optim.clip_grad_norm_(iter(params), max_norm, norm_type)
    assert_close(norm, nn.utils.clip_grad_norm_(twins, max_norm, norm_type))
    assert_close([param.grad.to_dense() for param in params[:5]], [twin.grad for twin in twins])


def test_embeddings_that_share_their_gradients_values(device):
    tables = nn.ModuleList(nn.Embedding(3, 2, sparse=True) for _ in range(2)).to(device)
    ids = torch.tensor([0, 2], device=device)
    (tables[0](ids) + tables[1](ids)).square().sum().backward()
    optim.clip_grad_norm_(tables.parameters(), 0.1)
    assert_close(optim.clip_grad_norm_(tables.parameters(), 1).item(), 0.1, rtol=1e-5, atol=0)


@sharing_memory
@pytest.mark.parametrize("count", [1, 2])
def test_scales_each_gradient_once_and_no_other(device, make, count):
    params, output = make(device)
    watcher = optim.SGD(params) if make is added_views and count == 1 else None
    (output() * torch.tensor([3.0, 4.0], device=device)).sum().backward()
    optim.clip_grad_norm_(params[:count], count**0.5)
    expected = [[0.6, 0.8]] * count + [[3.0, 4.0]] * (2 - count)
    assert_close([param.grad.to_dense().flatten().tolist() for param in params], expected, rtol=1e-5, atol=0)
    del watcher


@pytest.mark.kernels
@pytest.mark.parametrize("max_norm", [0.1, math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_leaves_nothing_for_the_step_to_sum(device, max_norm, dtype):
    table = nn.Embedding(9, 4, sparse=True).to(device, dtype)
    table(torch.tensor([5, 1, 5, 0], device=device)).sum().backward()
    grad, before = table.weight.grad, table.weight.grad.to_dense()
    norm = optim.clip_grad_norm_(table.weight, max_norm)
    assert_close(grad.to_dense(), (before * min(max_norm / norm, 1)).to(dtype))
    if device == "cpu" or (dtype == torch.float32 and torch_ops.backend(device) == "cuda"):
        assert not summed_rows.summed_rows(grad._values(), grad._indices(), 9, is_coalesced=False)


@pytest.mark.kernels
def test_a_gradient_added_to_an_empty_one_is_summed(device):
    head = torch_ops.HierarchicalSigmoid(2, 5, bias=False, sparse=True, device=device)
    head(torch.ones(1, 2, device=device), torch.tensor([-100], device=device)).backward()
    nn.functional.embedding(torch.tensor([3, 1, 3], device=device), head.weight, sparse=True).sum().backward()
    assert_close(optim.clip_grad_norm_(head.weight, 1).item(), 10**0.5, rtol=1e-6, atol=0)


def test_float16_sums_are_kept_only_where_they_fit(device):
    param = torch.zeros(4, dtype=torch.float16, device=device)
    param.grad = sparse([1, 1], [40000, 40000], param)
    optim.clip_grad_norm_(param, math.inf)
    assert param.grad.float().to_dense()[1] == 80000


def test_a_half_norm_does_not_overflow(device):
    param = torch.zeros(4, dtype=torch.float16, device=device)
    for grad in (torch.full_like(param, 40000), sparse([1, 1], [40000, 40000], param)):
        param.grad = grad
        assert optim.clip_grad_norm_(param, 1) == 80000
        assert_close(param.grad.float().to_dense().norm().item(), 1.0, rtol=1e-3, atol=0)


def test_edge_cases(cpu):
    param = torch.zeros(2)
    assert optim.clip_grad_norm_([], 1) == optim.clip_grad_norm_(param, 1) == 0
    param.grad = sparse([0, 1], [3, math.nan], param)
    with pytest.raises(RuntimeError, match="non-finite"):
        optim.clip_grad_norm_(param, 1, error_if_nonfinite=True)
    assert param.grad._values()[0] == 3
    for name, bad in [("max_norm", -1), ("max_norm", math.nan), ("norm_type", 0)]:
        with pytest.raises(ValueError, match=name):
            optim.clip_grad_norm_(param, **{"max_norm": 1} | {name: bad})
