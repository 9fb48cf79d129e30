import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests import shipping
from tests.contract import (
    ModuleContract,
    OperatorContract,
    WithoutFloat64,
    assert_accurate,
    assert_identical,
    cotangent,
)
from torch_ops import BatchBucketize, BucketEmbedding, use_backend
from torch_ops.ops.bucket_embedding import bucket_embedding

INF, NAN = math.inf, math.nan


class TestPlain(OperatorContract):
    differentiable = ("weight",)
    per_example = autocast = ("feature",)
    interpolate = False
    test_back_ends_refuse_the_same_arguments = None  # `call` is the operator behind the module's checks.

    def arguments(self, examples, dtype):
        return dict(
            # Odd sixteenths keep finite differences away from the knots.
            feature=((torch.randint(-12, 12, (examples, 4)) + 0.5) / 8).to(dtype),
            weight=torch.randn(11 if self.interpolate else 14, 5).to(dtype),
            indices=torch.tensor([3, 0, 3]),
            boundaries=torch.tensor([-1, 0, 0.5, -0.75, 1, -0.25, 0.25, 1.25], dtype=torch.float64),
            lengths=torch.tensor([3, 2, 3]),
        )

    def call(self, feature, weight, indices, boundaries, lengths):
        return bucket_embedding(feature, indices, boundaries, lengths, weight, self.interpolate, False)

    def test_errors_name_the_argument(self, cpu):
        """The module is the public face, so it is the module that words the errors."""
        module = BucketEmbedding(BatchBucketize([[0, 1]], [1]), 2, interpolate=self.interpolate)
        for feature, error, message in [
            ([[1.0, 2.0]], TypeError, "feature"),
            (torch.zeros(1, 2, dtype=torch.complex64), TypeError, "feature"),
            (torch.zeros(1, 2, device="meta"), ValueError, "device"),
            (torch.zeros(1, 1), IndexError, "indices"),
        ]:
            with pytest.raises(error, match=message):
                module(feature)
        module.weight = torch.nn.Parameter(torch.zeros(9, 2))
        with pytest.raises(ValueError, match=r"weight must have \d rows, got 9"):
            module(torch.zeros(1, 2))


class TestInterpolated(TestPlain):
    differentiable = ("feature", "weight")
    interpolate = inductor = True


class TestPlainModule(ModuleContract):
    repr_shows = "embedding_dim=3"
    ships = True
    interpolate = False

    def build(self, **factory):
        bucketize = BatchBucketize.from_quantiles(torch.randn(40, 2), int(torch.randint(2, 9, ())))
        return BucketEmbedding(bucketize, 3, interpolate=self.interpolate, **factory)

    def inputs(self, dtype):
        return (torch.randn(9, 2).to(dtype),)


class TestInterpolatedModule(TestPlainModule):
    test_runs_without_the_library = None  # test_special_values_without_the_library covers it.
    interpolate = True


def row_weights(lists, feature, interpolate):
    """(examples, lists, rows of the table): how much of each row goes into each embedding."""
    blocks = []
    for knots, column in zip(lists, feature.double().t().tolist()):
        rows = len(knots) + (1 if interpolate else 2)
        block = torch.zeros(len(column), rows, dtype=torch.float64)
        for example, value in enumerate(column):
            if math.isnan(value):
                block[example, -1] = 1
            elif interpolate:
                block[example, :-1] = torch.tensor([np.interp(value, knots, hat) for hat in np.eye(rows - 1)])
            else:
                block[example, sum(knot < value for knot in knots)] = 1
        blocks.append(block)
    return torch.block_diag(*blocks).view(len(lists), len(feature), -1).transpose(0, 1)


@pytest.mark.kernels
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("interpolate", [False, True])
@pytest.mark.parametrize(("examples", "width"), [(1, 1), (6, 50), (45, 16), (70, 3)])
def test_equals_weighted_rows(device, examples, width, interpolate, sparse):
    lists = [(torch.randperm(40)[:length].sort().values / 8 - 2.5).tolist() for length in (2, 17, 5)]
    pool = torch.cat([torch.randn(30), torch.tensor([NAN, INF, -INF, *lists[0], *lists[2]])])
    feature = pool[torch.randint(len(pool), (examples, 3))]
    module = BucketEmbedding(
        BatchBucketize(lists), width, interpolate=interpolate, sparse=sparse, device=device
    )
    torch.nn.init.normal_(module.weight)
    output = module(feature.to(device))
    output.backward(cotangent(output))

    mix = row_weights(lists, feature, interpolate)
    assert_accurate(output, mix @ module.weight.detach().cpu().double())
    assert_accurate(module.weight.grad, torch.einsum("nfr,nfd->rd", mix, cotangent(output).cpu().double()))
    assert module.weight.grad.is_sparse == sparse
    if sparse:
        assert module.weight.grad._indices()[0].tolist() == mix.sum((0, 1)).nonzero().flatten().tolist()


@pytest.mark.parametrize("interpolate", [False, True])
def test_initial_rows(interpolate):
    module = BucketEmbedding(
        BatchBucketize.from_quantiles(torch.randn(500, 4), 32), 64, interpolate=interpolate
    )
    assert not module(torch.full((4,), NAN)).any()
    assert (module.weight == 0).all(1).nonzero().flatten().tolist() == (module.offsets[1:] - 1).tolist()
    assert module.weight.std().item() == pytest.approx(0.02, rel=0.05)


def numbered(bucketize, device):
    """An interpolated embedding whose row i is the number i."""
    module = BucketEmbedding(bucketize, 1, interpolate=True, device=device)
    module.weight.detach().copy_(torch.arange(len(module.weight))[:, None])
    return module


@pytest.mark.kernels
def test_slope_is_zero_outside_the_knots_and_at_nan(device):
    module = numbered(BatchBucketize([[-INF, 0, 2, 2, 6, INF]]), device)
    feature = torch.tensor([-INF, -1, 1, 2, 3, 7, INF, NAN], device=device)[:, None].requires_grad_()
    output = module(feature)
    assert output.flatten().tolist() == [0, 0, 0.5, 1, 1.25, 2, 2, 3]
    output.sum().backward()
    assert feature.grad.flatten().tolist() == [0, 0, 0.5, 0.5, 0.25, 0, 0, 0]


def test_quantile_knots_reach_the_extremes(device):
    module = numbered(BatchBucketize.from_quantiles(torch.tensor([[0.0], [2], [3], [10]]), 2), device)
    assert module(torch.tensor([[-1.0], [1], [6], [11]], device=device)).flatten().tolist() == [
        0,
        0.5,
        1.5,
        2,
    ]


@pytest.mark.kernels
def test_constant_and_empty_columns_are_flat(device):
    module = numbered(BatchBucketize.from_quantiles(torch.tensor([[5, NAN], [5, NAN]]), 4), device)
    feature = torch.tensor([[4, -1], [6, 1], [NAN, NAN]], device=device)
    assert module(feature)[..., 0].tolist() == [[0, 2], [0, 2], [1, 3]]


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("knots", "value", "dtype"),
    [
        ([2**60 + 1, 2**60 + 5], 2**60 + 3, torch.int64),
        ([-(2**63), 2**63 - 1], 0, torch.int64),
        ([0.5, 1.5], 1, torch.uint8),
        ([-1.5e308, 1.5e308], 0, torch.float64),
        ([-1e300, 1e300], 0, torch.float32),
    ],
)
def test_midpoints_at_the_limits_of_the_types(device, knots, value, dtype):
    feature = torch.tensor([value], dtype=dtype, device=device)
    assert numbered(BatchBucketize([knots]), device)(feature).item() == 0.5


@pytest.mark.parametrize("boundaries", [[], [1], [1, 1], [1, INF]])
def test_given_boundaries_must_leave_two_knots(boundaries):
    with pytest.raises(ValueError, match="list 1"):
        BucketEmbedding(BatchBucketize([[0, 1], boundaries]), 2, interpolate=True)


@pytest.mark.parametrize("interpolate", [False, True])
@pytest.mark.parametrize("shape", [(3,), (2, 5, 3)])
def test_leading_dimensions(device, shape, interpolate):
    module = BucketEmbedding(BatchBucketize([[-9, 9]] * 2, [2, 0]), 4, interpolate=interpolate, device=device)
    feature = torch.randn(shape, device=device, requires_grad=True)
    outputs = module(feature), module(feature.view(-1, 3)).view(*shape[:-1], 2, 4)
    leaves = (module.weight, feature) if interpolate else (module.weight,)
    assert_identical(*outputs)
    assert_close(*(torch.autograd.grad(output, leaves, cotangent(output)) for output in outputs))


def test_sparse_gradient_under_compile(device):
    torch.compiler.reset()
    module = BucketEmbedding(BatchBucketize([[0, 1]]), 2, sparse=True, device=device)
    torch.compile(module, backend="aot_eager")(torch.ones(3, 1, device=device)).sum().backward()
    assert module.weight.grad._indices().tolist() == [[1]]
    assert module.weight.grad._values().tolist() == [[3, 3]]


def test_a_refused_checkpoint_changes_nothing():
    module, other = (BucketEmbedding(BatchBucketize([range(n)]), width) for n, width in ((2, 2), (5, 3)))
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with pytest.raises(ValueError, match="weight of shape"):
        module.load_state_dict(other.state_dict())
    assert_identical(dict(module.state_dict()), before)


def test_one_graph_serves_every_batch_size(device):
    module = BucketEmbedding(BatchBucketize([[-1, 1]] * 2), 3, interpolate=True, device=device)
    features = [torch.randn(rows, 2, device=device, requires_grad=True) for rows in (5, 9)]
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for feature in features:
            assert_close(
                *(torch.autograd.grad(run(feature).sum(), module.weight) for run in (compiled, module))
            )


@pytest.mark.parametrize("interpolate", [False, True])
def test_built_under_the_meta_device(interpolate):
    def build():
        return BucketEmbedding(BatchBucketize([[0, 1, 1], [2.5, 3]]), 3, interpolate=interpolate)

    with torch.device("meta"):
        empty = build()
    module, feature = build(), torch.randn(4, 2)
    assert empty(feature.to("meta")).shape == (4, 2, 3)
    empty.load_state_dict(module.state_dict(), assign=True)
    assert_identical(empty(feature), module(feature))


@pytest.mark.parametrize("interpolate", [False, True])
def test_per_example_gradients(device, interpolate):
    module = BucketEmbedding(BatchBucketize([[-1, 1]] * 2), 3, interpolate=interpolate, device=device)
    features = torch.randn(4, 2, device=device)

    def loss(weight, feature):
        return torch.func.functional_call(module, {"weight": weight}, feature).square().sum()

    expected = [torch.autograd.grad(loss(module.weight, row), module.weight)[0] for row in features]
    assert_close(
        torch.func.vmap(torch.func.grad(loss), (None, 0))(module.weight, features), torch.stack(expected)
    )


def every_kind_of_list():
    """Calls on real and on integer boundaries, plain and interpolated."""
    lists = (
        [[-INF, -1e300, 0.1, 0.1, 2, INF], [-3e38, 3e38]],
        [[-(2**63), 0, 2**40 + 1, 2**40 + 3, 2**63 - 1], [1, 2]],
    )
    modules = torch.nn.ModuleList(
        BucketEmbedding(BatchBucketize(each), 2, interpolate=interpolate, sparse=interpolate)
        for each in lists
        for interpolate in (False, True)
    )
    reals = torch.tensor([NAN, -INF, INF, 0.1, 0, -0.5, 1.5, 2, 2.0**40, 2.0**63, -(2.0**63), 1e38, 7])
    integers = torch.tensor([-(2**63), 2**63 - 1, 0, 1, 2, 2**40 + 2, -7])
    return modules, *(torch.stack([values, values.flip(0)], 1) for values in (reals, integers))


@pytest.mark.parametrize("check", [shipping.check_onnx, shipping.check_portable])
def test_special_values_without_the_library(check):
    def call(modules, reals, integers):
        return modules[0](integers), modules[1](reals), modules[3](reals), modules[3](integers)

    modules, reals, integers = every_kind_of_list()
    check(
        shipping.Serving(modules, call),
        (reals[:3], integers[:3]),
        (reals, integers),
        (reals[:1], integers[:1]),
    )


def test_special_values_need_no_float64_on_aten():
    modules, reals, integers = every_kind_of_list()
    calls = [(module, reals) for module in modules] + [(module, integers) for module in modules[2:]]
    for module, feature in calls:
        expected = module(feature)
        with use_backend("aten"), WithoutFloat64():
            actual = module(feature)
            actual.sum().backward()
        assert_close(actual, expected)
