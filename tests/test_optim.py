import copy
import io
import math
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_ops
from tests.contract import FLOATS, assert_identical, assert_survives_bad_arguments, scattered
from tests.gradients import random_gradient, sharing_memory, sparse
from torch_ops import optim
from torch_ops._core.resizing import replace_rows

SETTINGS = {
    "sgd": ("SGD", dict(lr=0.1)),
    "momentum": ("SGD", dict(lr=0.1, momentum=0.9, weight_decay=0.05)),
    "adagrad": ("Adagrad", dict(lr=0.1, weight_decay=0.05, initial_accumulator_value=0.2, eps=1e-3)),
    "rowwise": ("Adagrad", dict(lr=0.1, weight_decay=0.05, initial_accumulator_value=0.2, rowwise=True)),
    "adamw": ("AdamW", dict(lr=0.1, eps=1e-3, weight_decay=0.05)),
}
each_rule = pytest.mark.parametrize("rule", SETTINGS)


def ours(rule, params):
    name, options = SETTINGS[rule]
    return getattr(optim, name)(params, **options)


class RowwiseAdagrad:
    """For parameters that are one row each."""

    def __init__(self, params, lr, weight_decay, initial_accumulator_value, rowwise):
        self.lr, self.decay, self.totals = lr, weight_decay, dict.fromkeys(params, initial_accumulator_value)

    def step(self):
        for row in self.totals:
            if row.grad is not None:
                grad = row.grad + self.decay * row
                self.totals[row] += grad.square().mean().item()
                row -= self.lr * grad / (math.sqrt(self.totals[row]) + 1e-10)


def reference(rule, params):
    name, options = SETTINGS[rule]
    return (RowwiseAdagrad if rule == "rowwise" else getattr(torch.optim, name))(params, **options)


def assert_follows_rows(rule, param, kinds):
    """Each row, as a float64 parameter of its own under PyTorch's optimizer, must end up the same."""
    rows = [row.clone() for row in param.detach().cpu().double()]
    optimizer, by_row = ours(rule, [param]), reference(rule, rows)
    for kind in kinds:
        param.grad = grad = random_gradient(param, kind)
        touched = set(grad._indices()[0].tolist()) if grad.is_sparse else range(len(rows))
        for index, (row, summed) in enumerate(zip(rows, grad.cpu().double().to_dense())):
            row.grad = summed if index in touched else None
        optimizer.step(), by_row.step()
    precise = param.detach().double() + optimizer.state[param].get("remainder", 0)
    error = 1e-12 if param.dtype == torch.float64 else 2e-6
    assert_close(precise.cpu(), torch.stack(rows), rtol=error, atol=error)
    assert_identical(param.detach(), precise.to(param.dtype))


MIXED = ["dense", "repeated", "sorted", "empty", "dense", "repeated"]


@pytest.mark.kernels
@each_rule
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("features", [37, 40])
def test_each_row_is_a_parameter_of_its_own(device, rule, dtype, features):
    assert_follows_rows(rule, torch.randn(19, features).to(device, dtype), MIXED)


@pytest.mark.kernels
@each_rule
@pytest.mark.parametrize("shape", [(40,), (9, 1), (11, 3), (5, 2, 3)], ids=str)
def test_any_shape_and_strides(device, rule, shape):
    for arrange in (torch.clone, scattered):
        assert_follows_rows(rule, arrange(torch.randn(shape, device=device)), MIXED[1:])


@each_rule
def test_enough_rows_for_several_threads(device, rule):
    assert_follows_rows(rule, torch.randn(500, 130, device=device), ["repeated", "sorted", "dense"])


@pytest.mark.parametrize("rule", ["sgd", "momentum", "adagrad", "adamw"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_dense_gradients_equal_pytorch(device, rule, dtype):
    params = [
        torch.randn(shape).to(device, dtype) for shape in [(), (0, 3), (3, 0), (7,), (5, 33), (4, 3, 2, 2)]
    ]
    params[-1] = params[-1].contiguous(memory_format=torch.channels_last)
    twins = [param.to(torch.promote_types(dtype, torch.float32), copy=True) for param in params]
    optimizer, expected = ours(rule, params), reference(rule, twins)
    for step in range(6):
        for index, (param, twin) in enumerate(zip(params, twins)):
            param.grad = None if index == step else random_gradient(param, "dense")
            twin.grad = None if index == step else param.grad.to(twin.dtype, copy=True)
        optimizer.step(), expected.step()
    assert_close([param + optimizer.state[param].get("remainder", 0) for param in params][1:], twins[1:])
    assert_close(params[0], twins[0].to(dtype))


def test_adamw_without_averaging(device):
    param = torch.zeros(2, device=device)
    param.grad = sparse([1], [-4.0], param)
    optim.AdamW([param], lr=0.5, betas=(0, 0)).step()
    assert_close(param.tolist(), [0.0, 0.5])


@pytest.mark.kernels
def test_a_repeated_row_steps_once(device):
    param = torch.zeros(2, 1, device=device)
    param.grad = sparse([0, 0], [[1.0], [2.0]], param)
    optimizer = optim.Adagrad([param], lr=0.1)
    optimizer.step()
    assert_close(optimizer.state[param]["sum"].tolist(), [[9.0], [0.0]])
    assert_close(param.cpu(), torch.tensor([[-0.1], [0]]))


def test_a_tied_table_may_turn_dense(device):
    table = nn.Embedding(2, 1, sparse=True, device=device)
    nn.init.zeros_(table.weight)
    dense_use = table.weight[:, 0] @ torch.tensor([2.0, 3.0], device=device)
    (table(torch.tensor([0], device=device)).sum() + dense_use).backward()
    optim.AdamW(table.parameters(), lr=0.1, weight_decay=0).step()
    assert_close(table.weight.cpu(), torch.full((2, 1), -0.1))


def test_accumulated_embedding_and_gather_gradients(device):
    def trained(is_sparse):
        torch.manual_seed(1)
        table, matrix = nn.Embedding(9, 4, sparse=is_sparse).to(device), torch.ones(6, 5, device=device)
        optimizer = optim.Adagrad([table.weight, matrix.requires_grad_()], lr=0.1)
        for step in range(6):
            ids = torch.randint(5, (3, 4)).to(device)
            (table(ids).sum() + matrix.gather(1, ids, sparse_grad=is_sparse).square().sum()).backward()
            if step % 2:
                assert table.weight.grad.is_sparse == matrix.grad.is_sparse == is_sparse
                optimizer.step()
                optimizer.zero_grad(set_to_none=step == 1)
        return table.weight, matrix

    assert_close(trained(True), trained(False))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_small_updates_to_halves_add_up(device, dtype):
    param = torch.tensor([1, 1, -math.inf, 1], dtype=dtype, device=device)
    optimizer = optim.SGD([param], lr=2**-13)
    for step in range(128):
        param.grad = sparse([0, 1, 2], [1, 1, 1], param)
        optimizer.step()
        if step == 63:
            param[1] = 2  # A weight that the user sets is respected.
    assert param.tolist() == [1 - 2**-6, 2 - 2**-7, -math.inf, 1]


@pytest.mark.kernels
@each_rule
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(2,), (2, 24)], ids=str)
@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_an_overwritten_half_forgets_its_remainder(device, rule, dtype, shape, kind):
    param = torch.full(shape, 100, dtype=dtype, device=device)
    optimizer = ours(rule, [param])
    layout = (lambda grad: grad) if kind == "dense" else (lambda grad: grad.to_sparse(1))
    param.grad = layout(torch.full_like(param, 1.9))
    optimizer.step()
    assert optimizer.state[param]["remainder"].abs().min() > 1e-3
    param.data.fill_(0.01)
    optimizer.param_groups[0]["lr"] = 0
    optimizer.step()
    assert_identical(param, torch.full_like(param, 0.01))


@each_rule
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_resumed_run_equals_one_that_never_stopped(device, rule, dtype):
    def run(optimizer, params, kinds):
        torch.manual_seed(2)
        for kind in kinds:
            params[0].grad, params[1].grad = (
                random_gradient(params[0], kind),
                random_gradient(params[1], "dense"),
            )
            optimizer.step()
        return params, optimizer.state_dict()["state"]

    params = [torch.randn(shape).to(device, dtype) for shape in [(8, 5), (3,)]]
    optimizer = ours(rule, params)
    run(optimizer, params, MIXED)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed = [copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    for saved in (optimizer.state_dict(), torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)):
        resumed.append(type(optimizer)([param.clone() for param in params]))
        resumed[-1].load_state_dict(saved)
    expected = run(optimizer, params, MIXED)
    for twin in resumed:
        assert_identical(run(twin, twin.param_groups[0]["params"], MIXED), expected)


@pytest.mark.parametrize("rule", ["momentum", "adagrad", "adamw"])
def test_takes_over_from_pytorch(rule):
    param = torch.randn(4, 3)
    param.grad, theirs = torch.randn(4, 3), reference(rule, [param])
    theirs.step()
    twin = param.clone()
    twin.grad, optimizer = param.grad.to_sparse(1), ours(rule, [twin])
    optimizer.load_state_dict(theirs.state_dict())
    theirs.step(), optimizer.step()
    assert_close(twin, param)


@each_rule
def test_state_does_not_depend_on_the_gradients_layout(rule):
    def shapes(kind):
        param = torch.randn(6, 3)
        param.grad, optimizer = random_gradient(param, kind), ours(rule, [param])
        optimizer.step()
        return {name: (value.shape, value.dtype) for name, value in optimizer.state[param].items()}

    assert shapes("dense") == shapes("sorted") == shapes("empty")


@each_rule
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("ids", [[0, 4], [4, 0], [-1, 2], [2, -7]], ids=str)
def test_a_step_that_raises_changes_nothing(cpu, rule, steps_before, ids):
    params = [torch.randn(4, 3) for _ in range(3)]
    optimizer = ours(rule, [{"params": params[:2]}, {"params": params[2:]}])
    for param, kind in zip(params, ["dense", "repeated", "sorted"]):
        param.grad = random_gradient(param, kind)
    for _ in range(steps_before):
        optimizer.step()
    before = copy.deepcopy((params, optimizer.state_dict()["state"]))
    params[2].grad = sparse(ids, torch.ones(2, 3), params[2])
    with pytest.raises(IndexError, match=r"indices must be in \[0, 4\)"):
        optimizer.step()
    assert_identical((params, optimizer.state_dict()["state"]), before)


def test_state_follows_a_cast_but_not_a_new_shape(cpu):
    model = nn.Linear(3, 2)
    optimizer = optim.AdamW(model.parameters())
    for dtype in (torch.float32, torch.float64):
        model.to(dtype)(torch.ones(3, dtype=dtype)).sum().backward()
        optimizer.step()
    assert optimizer.state[model.bias]["exp_avg"].dtype == torch.float64
    assert optimizer.state[model.bias]["step"] == 2

    with pytest.raises(ValueError, match=r"exp_avg.*\(5, 3\), got \(2, 3\)"):
        optim.AdamW(nn.Linear(3, 5).parameters()).load_state_dict(optimizer.state_dict())
    weight, model.bias.data = model.weight.clone(), torch.zeros(5, dtype=torch.float64)
    model.bias.grad = torch.zeros_like(model.bias)
    with pytest.raises(ValueError, match="new optimizer"):
        optimizer.step()
    assert_identical(model.weight, weight)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        *[(name, "lr", bad) for name in ("SGD", "Adagrad", "AdamW") for bad in (-1, math.nan, math.inf, "1")],
        ("SGD", "momentum", -0.1),
        ("SGD", "weight_decay", -0.1),
        ("Adagrad", "initial_accumulator_value", -1),
        ("Adagrad", "rowwise", "yes"),
        ("AdamW", "eps", -1e-8),
        *[("AdamW", "betas", bad) for bad in (0.9, (0.9,), (1, 0.9), (0.9, -0.1))],
    ],
)
def test_bad_hyperparameters(name, option, value):
    kind, params = getattr(optim, name), [torch.zeros(1)]
    with pytest.raises(ValueError, match=option):
        kind(params, **{option: value})
    with pytest.raises(ValueError, match=option):
        kind([{"params": params, option: value}])


def test_refuses_what_it_cannot_do():
    param = torch.zeros(2, dtype=torch.complex64)
    with pytest.raises(ValueError, match="amsgrad"):
        optim.AdamW([param]).load_state_dict(torch.optim.AdamW([param], amsgrad=True).state_dict())
    param.grad = torch.ones_like(param)
    with pytest.raises(TypeError, match="complex64"):
        optim.SGD([param]).step()


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_groups_schedulers_closures_and_hooks(device, name):
    def trained(library, is_sparse):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Embedding(3, 4, sparse=is_sparse), nn.Linear(4, 1)).to(device)
        groups = [{"params": model[0].parameters(), "weight_decay": 0.3}, {"params": model[1].parameters()}]
        optimizer, log = getattr(library, name)(groups), []
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=6)
        optimizer.register_step_post_hook(lambda *_: log.append(model[1].bias.clone()))

        def closure():
            optimizer.zero_grad()
            (loss := model(torch.tensor([2, 0, 1, 0], device=device)).square().sum()).backward()
            return loss

        for _ in range(5):
            log.append(optimizer.step(closure))
            schedule.step()
        return log, model.state_dict()

    assert_close(trained(optim, True), trained(torch.optim, False))


def test_grad_scaler_skips_an_overflow(device):
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True).to(device)
    optimizer, scaler = optim.SGD(table.parameters(), lr=1), torch.amp.GradScaler(device)
    for factor in (math.inf, 3):
        optimizer.zero_grad()
        scaler.scale(table(torch.tensor([1, 1], device=device)).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert table.weight.tolist() == [[0], [-6], [0]]


@sharing_memory
@pytest.mark.parametrize("unscales_first", [False, True])
@pytest.mark.parametrize("groups", [[slice(2)], [slice(1), slice(1, 2)]], ids=["one optimizer", "two"])
def test_grad_scaler_with_gradients_that_share_memory(device, make, unscales_first, groups):
    params, output = make(device)
    optimizers = [optim.SGD(params[group], lr=1) for group in groups]
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    for step in (1, 2):
        scaler.scale((output() * torch.tensor([1.0, 2.0], device=device)).sum()).backward()
        for optimizer in optimizers:
            if unscales_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        assert [param.flatten().tolist() for param in params] == [[-step, -2 * step]] * 2


def test_an_optimizer_takes_its_hooks_along():
    param = nn.Parameter(torch.zeros(1))
    optimizer = optim.SGD([param])
    optimizer.load_state_dict(optimizer.state_dict())
    assert len(param._post_accumulate_grad_hooks) == 1
    del optimizer
    assert not param._post_accumulate_grad_hooks


@each_rule
@pytest.mark.parametrize("kind", ["dense", "sorted"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autograd_notices_a_step(device, rule, kind, dtype):
    param = torch.ones(3, dtype=dtype, device=device, requires_grad=True)
    loss, param.grad = param.square().sum(), random_gradient(param, kind)
    ours(rule, [param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Operations(TorchDispatchMode):
    """Records the operators that run, and the dtypes of their results."""

    def __init__(self):
        super().__init__()
        self.names, self.dtypes = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.names.add(op.name())
        self.dtypes |= {leaf.dtype for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)}
        return result


@pytest.mark.kernels
@each_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_tensor_rate_is_read_where_it_lies(device, rule, dtype):
    param, lr = torch.randn(6, 8).to(device, dtype), torch.tensor([0.5], device=device)
    twin = param.clone()
    optimizer, expected = ours(rule, [{"params": [param], "lr": lr}]), ours(rule, [twin])
    for step, kind in enumerate(["dense", "dense", "dense", "repeated", "dense"]):
        lr.fill_(rate := 2.0**-step)
        expected.param_groups[0]["lr"] = rate
        param.grad = twin.grad = random_gradient(param, kind)
        with Operations() as operations:
            optimizer.step()
        expected.step()
        assert step not in (1, 2) or "aten::_local_scalar_dense" not in operations.names
    assert_close(param, twin)


@each_rule
def test_aten_needs_no_float64(rule):
    param = torch.randn(6, 3)
    optimizer = ours(rule, [param])
    for kind in MIXED:
        param.grad = random_gradient(param, kind)
        with torch_ops.use_backend("aten"), Operations() as operations:
            optim.clip_grad_norm_(param, 0.1)
            optimizer.step()
        assert torch.float64 not in operations.dtypes


@each_rule
@pytest.mark.parametrize("sizes", [(9,), (3,), (2, 6), (9, 4, 7)], ids=str)
@pytest.mark.parametrize("saves", [False, True], ids=["carries on", "saves first"])
def test_old_rows_keep_their_state_through_resizes(device, rule, sizes, saves):
    """Kept rows go on as if nothing had happened, and new ones as under a new optimizer."""
    param, kept = torch.randn(6, 3, device=device), min(6, *sizes)
    old = param[:kept].clone()
    optimizer, old_optimizer = ours(rule, [param]), ours(rule, [old])
    for _ in range(3):
        param.grad = random_gradient(param, "dense")
        old.grad = param.grad[:kept]
        optimizer.step(), old_optimizer.step()
    for size in sizes:
        replace_rows(param, torch.cat([param, torch.randn(9, 3, device=device)])[:size].clone())
    if saves:
        saved, optimizer = optimizer.state_dict(), ours(rule, [param])
        optimizer.load_state_dict(saved)
    new = param[kept:].clone()
    new_optimizer = ours(rule, [new])
    for layout in (torch.clone, lambda grad: grad.to_sparse(1), torch.clone):
        grad = random_gradient(param, "dense")
        param.grad, old.grad, new.grad = layout(grad), layout(grad[:kept]), layout(grad[kept:])
        optimizer.step(), old_optimizer.step(), new_optimizer.step()
    assert_close(param, torch.cat([old, new]))


def test_inside_a_compiled_function(device):
    param = torch.zeros(3, device=device, requires_grad=True)
    optimizer = optim.SGD([param], lr=1)

    @torch.compile(backend="aot_eager")
    def step():
        optim.clip_grad_norm_([param], 1)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(2):
        param.grad = sparse([1, 1], [1, 2], param)
        step()
    assert_close(param.cpu(), torch.tensor([0.0, -2, 0]))


def test_training_imports_neither_the_compiler_nor_dtensor():
    program = """
import sys, torch, torch_ops
table = torch.nn.Embedding(3, 2, sparse=True)
optimizer = torch_ops.optim.AdamW(table.parameters())
table(torch.tensor([1])).sum().backward()
torch_ops.optim.clip_grad_norm_(table.parameters(), 1), optimizer.step(), optimizer.zero_grad()
print(sorted({"torch._dynamo", "torch.distributed.tensor"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


@pytest.mark.kernels
@each_rule
@pytest.mark.parametrize("kind", ["dense", "repeated"])
def test_survives_bad_arguments_through_torch_ops(rule, kind):
    param = torch.randn(6, 3).bfloat16()
    param.grad = random_gradient(param, kind)
    assert_survives_bad_arguments(ours(rule, [param]).step)
