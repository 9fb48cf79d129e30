"""`linear_cross_entropy` and `linear_log_probs`, against plain PyTorch on the whole matrix of logits."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.contract import OperatorContract, assert_accurate, assert_identical, cotangent
from torch_ops.ops import table_gradients
from torch_ops.ops.linear_cross_entropy import linear_cross_entropy
from torch_ops.ops.linear_log_probs import linear_log_probs


def layer(examples, features, classes, dtype=torch.float64, device="cpu", spread=1.0):
    return dict(
        input=(torch.randn(*examples, features) * spread).to(device, dtype),
        linear_weight=(torch.randn(classes, features) / features**0.5).to(device, dtype),
        linear_bias=torch.randn(classes).to(device, dtype),
    )


def plain_logits(input, linear_weight, linear_bias=None, softcap=None, temperature=None):
    if temperature is None:
        logits = F.linear(input, linear_weight, linear_bias)
    else:
        logits = F.linear(input, linear_weight) / temperature + (0 if linear_bias is None else linear_bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def plain_loss(
    target,
    weight=None,
    reduction="mean",
    label_smoothing=0.0,
    z_loss=0.0,
    sample_weight=None,
    exclude=None,
    **linear,
):
    """One example at a time, on the classes that are left to it."""
    logits, losses = plain_logits(**linear), []
    rows = (
        [()] * target.numel()
        if exclude is None
        else exclude.expand(*target.shape, -1).flatten(0, -2).tolist()
    )
    for row, own, excluded in zip(logits.flatten(0, -2), target.flatten().tolist(), rows):
        if own == -100:
            losses.append(row.sum() * 0)
            continue
        left = sorted(set(range(len(row))) - set(excluded) | {own})
        options = dict(weight=None if weight is None else weight[left], label_smoothing=label_smoothing)
        position = torch.tensor(left.index(own), device=row.device)
        loss = F.cross_entropy(row[left], position, reduction="sum", **options)
        losses.append(loss + z_loss * row[left].logsumexp(0) ** 2)
    losses = torch.stack(losses).view(target.shape) * (1 if sample_weight is None else sample_weight)
    counted = target[target != -100]
    divisor = 1 if reduction == "sum" else len(counted) if weight is None else weight[counted].sum()
    return losses if reduction == "none" else losses.sum() / divisor


def plain_log_probs(ids, **linear):
    log_probs = plain_logits(**linear).log_softmax(-1)
    rows = ids.reshape(*log_probs.shape[:-1], -1).long()
    picked = torch.where(rows >= 0, log_probs.gather(-1, rows.clamp(min=0)), 0)
    return picked.view(ids.shape), -(log_probs.exp() * log_probs).sum(-1)


def results(function, arguments, trained):
    leaves = {name: arguments[name].detach().requires_grad_() for name in trained}
    outputs = function(**arguments | leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return *outputs, *torch.autograd.grad(outputs, list(leaves.values()), [cotangent(out) for out in outputs])


TABLE = ("input", "linear_weight", "linear_bias")


class Contract(OperatorContract):
    differentiable = TABLE
    is_loss = True

    def test_autocast(self, device):
        """A float32 table is multiplied in the autocast dtype, and keeps its float32 gradient."""
        arguments = self.make(device)
        halves = arguments | {name: arguments[name].bfloat16() for name in ("input", "linear_weight")}

        def call(**arguments):
            with torch.autocast(device, torch.bfloat16):
                return self.call(**arguments)

        for given in (arguments, *(arguments | {name: halves[name]} for name in ("input", "linear_weight"))):
            for result, expected in zip(self.results(given, call), self.exact_results(halves), strict=True):
                assert_accurate(result, expected, torch.bfloat16 if result.grad_fn is None else torch.float32)


class TestLinearCrossEntropy(Contract):
    per_example = ("input", "target", "sample_weight")
    differentiable = (*TABLE, "sample_weight")
    inductor = True

    def arguments(self, examples, dtype):
        target = torch.randint(13, (examples,))
        target[1:2] = -100
        others = dict(target=target, sample_weight=torch.rand(examples).to(dtype))
        return layer([examples], 7, 13, dtype) | others

    def call(self, **arguments):
        return linear_cross_entropy(**arguments, reduction="none", label_smoothing=0.1, z_loss=0.01)


class TestLinearLogProbs(Contract):
    per_example = ("input", "ids")
    differentiable = (*TABLE, "temperature")
    differentiable_outputs = 2

    def arguments(self, examples, dtype):
        others = dict(ids=torch.randint(-1, 13, (examples, 3)), temperature=torch.tensor([0.75], dtype=dtype))
        return layer([examples], 7, 13, dtype) | others

    def call(self, **arguments):
        return linear_log_probs(**arguments, softcap=4.0)


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(table_gradients.Gradients, "_height", lambda self: 9)


OPTIONS = [
    (),
    ("weight", "label_smoothing"),
    ("z_loss", "softcap", "sample_weight"),
    ("exclude", "temperature", "weight"),
    ("label_smoothing", "temperature", "z_loss"),
    ("label_smoothing", "exclude", "weight", "softcap", "z_loss", "temperature", "sample_weight"),
]


@pytest.mark.kernels
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("names", OPTIONS, ids="+".join)
def test_loss_equals_the_plain_one(device, short_blocks, names, reduction):
    target = torch.randint(901, (4, 5), device=device)
    target[0, 2:] = -100
    exclude = torch.randint(-1, 901, (4, 1, 30), device=device)
    exclude[:, 0, :2] = target[:, :1]
    options = dict(
        weight=torch.rand(901, dtype=torch.float64, device=device),
        label_smoothing=0.2,
        z_loss=0.03,
        softcap=3.0,
        temperature=torch.tensor(0.6, dtype=torch.float64, device=device),
        sample_weight=torch.randn(4, 5, dtype=torch.float64, device=device),
        exclude=exclude,
    )
    arguments = layer([4, 5], 6, 901, device=device) | {name: options[name] for name in names}
    arguments |= dict(target=target, reduction=reduction)
    others = {"temperature", "sample_weight"} & set(names)
    expected = dict(zip(["loss", *TABLE, *others], results(plain_loss, arguments, [*TABLE, *others])))
    for trained in ([*TABLE, *others], ["input", *others], ["linear_bias"]):
        for name, result in zip(["loss", *trained], results(linear_cross_entropy, arguments, trained)):
            assert_accurate(result, expected[name])


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(), (1,), (40,)], ids=str)
def test_log_probs_equal_the_plain_ones(device, short_blocks, shape):
    ids = torch.randint(-2, 30, (2, 10, *shape), device=device, dtype=torch.int32) * 29
    arguments = layer([2, 10], 5, 901, device=device, spread=4) | dict(ids=ids, temperature=1.5)
    for result, expected in zip(*(results(f, arguments, TABLE) for f in (linear_log_probs, plain_log_probs))):
        assert_accurate(result, expected)


def test_is_a_drop_in_for_pytorchs_loss(device):
    arguments, target = layer([50], 8, 20, device=device), torch.randint(20, (50,), device=device)
    options = dict(weight=torch.rand(20).to(device).double(), ignore_index=3, label_smoothing=0.1)
    expected = F.cross_entropy(plain_logits(**arguments), target, **options)
    assert_close(linear_cross_entropy(**arguments, target=target.int(), **options), expected)
    one = arguments | dict(input=arguments["input"][0], target=target[0], reduction="none")
    assert_close(linear_cross_entropy(**one), F.cross_entropy(plain_logits(**arguments)[0], target[0]))


@pytest.mark.parametrize("spread", [1, 6])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "autocast"])
def test_error_is_at_most_plain_pytorchs(device, precision, spread):
    """In float32 both make the same roundings, so either error may be a little the greater."""
    arguments = layer(
        [301], 50, 3001, getattr(torch, precision.replace("autocast", "float32")), device, spread
    )
    target = torch.randint(3001, (301,), device=device)

    def run(function, arguments):
        def call(**arguments):
            with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
                return function(**arguments, reduction="none"), function(**arguments, reduction="mean")

        leaves = {name: arguments[name].detach().requires_grad_() for name in TABLE}
        losses, mean = call(**leaves)
        return losses, *torch.autograd.grad(mean * 300, list(leaves.values()))

    def plain(reduction, **arguments):
        return F.cross_entropy(plain_logits(**arguments), target, reduction=reduction)

    exact = run(plain, {name: tensor.double() for name, tensor in arguments.items()})
    ours = run(lambda **arguments: linear_cross_entropy(**arguments, target=target), arguments)
    for name, result, theirs, expected in zip(["loss", *TABLE], ours, run(plain, arguments), exact):
        allowed = (theirs - expected).norm()
        if precision == "float32":
            allowed = 1.2 * max(allowed, torch.finfo(torch.float32).eps * expected.norm())
        assert (result - expected).norm() <= allowed, name


@pytest.mark.kernels
def test_a_tiny_loss_keeps_its_relative_accuracy(device):
    input, weight = torch.eye(4, device=device) * 40, torch.eye(4, device=device)
    arguments = dict(input=input, linear_weight=weight, target=torch.arange(4, device=device))
    loss, grad = results(linear_cross_entropy, arguments, ["input"])
    tiny = torch.tensor(-40.0).exp()
    assert_close(loss.cpu(), 3 * tiny, rtol=1e-5, atol=0)
    assert_close(grad.cpu(), (1 - 4 * torch.eye(4)) * tiny / 4 * cotangent(loss).cpu(), rtol=1e-5, atol=0)


@pytest.mark.kernels
def test_ignored_examples_reach_nothing(device):
    arguments = layer([6], 4, 9, device=device) | dict(target=torch.tensor([1, -100] * 3, device=device))
    expected = results(linear_cross_entropy, arguments, TABLE)
    arguments["input"][1::2] = torch.nan
    assert_identical(results(linear_cross_entropy, arguments, TABLE), expected)
    arguments["target"].fill_(-100)
    assert not any(result.any() for result in results(linear_cross_entropy, arguments, TABLE))


@pytest.mark.kernels
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_a_bias_of_minus_infinity(device, softcap):
    arguments = layer([5], 4, 500, device=device) | dict(
        target=torch.arange(495, 500, device=device), softcap=softcap
    )
    arguments["linear_bias"][:450] = -torch.inf
    for result, expected in zip(*(results(f, arguments, TABLE) for f in (linear_cross_entropy, plain_loss))):
        assert_accurate(result, expected)


def test_a_scalar_loss_under_transforms(device):
    """The contract has one loss per example. A scalar one forms the table's gradient in the forward pass."""
    arguments, target = layer([6], 3, 5, device=device), torch.tensor([0, 1, -100, 4, 4, 2], device=device)
    leaves = [tensor.requires_grad_() for tensor in arguments.values()]

    def loss(input, weight, bias):
        return linear_cross_entropy(input, weight, target, linear_bias=bias, z_loss=0.1) * 3

    assert torch.autograd.gradcheck(loss, leaves, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loss, leaves, fast_mode=True)
    total = loss(*leaves)
    expected = torch.autograd.grad(total, leaves, retain_graph=True)
    assert_identical(torch.autograd.grad(total, leaves), expected)
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_close(torch.autograd.grad(compiled(*leaves), leaves), expected)


def test_a_loss_scale_saves_small_float16_gradients(device):
    arguments = layer([64], 8, 2000, torch.float16, device)
    target, weight = (
        torch.zeros(64, dtype=torch.int64, device=device),
        arguments["linear_weight"].requires_grad_(),
    )
    (
        linear_cross_entropy(**arguments, target=target, sample_weight=torch.full((64,), 1e-4, device=device))
        * 2**16
    ).backward()
    exact = {name: tensor.double() for name, tensor in arguments.items()} | dict(target=target)
    expected = (
        results(plain_loss, exact, ["linear_weight"])[1] / cotangent(torch.ones(())).item() * 1e-4 * 2**16
    )
    assert_accurate(weight.grad[1:], expected[1:])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (dict(label_smoothing=1.5), ValueError),
        (dict(label_smoothing=float("nan")), ValueError),
        (dict(z_loss=-1), ValueError),
        (dict(softcap=0), ValueError),
        (dict(softcap="30"), TypeError),
        (dict(temperature=-1.0), ValueError),
        (dict(temperature=torch.zeros(())), ValueError),
        (dict(temperature=torch.ones(3)), ValueError),
        (dict(reduction="max"), ValueError),
        (dict(target=torch.ones(3, 5).softmax(1)), TypeError),
        (dict(target=torch.tensor([0, -1, 2])), IndexError),
        (dict(weight=torch.ones(4)), ValueError),
        (dict(exclude=torch.tensor([5])), IndexError),
        (dict(exclude=torch.zeros(2, 4, dtype=torch.int64)), ValueError),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_bad_options_are_named(cpu, options, error):
    with pytest.raises(error, match=next(iter(options))):
        linear_cross_entropy(**layer([3], 2, 5) | dict(target=torch.arange(3)) | options)
