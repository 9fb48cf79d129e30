"""The passes over a table that the heads are made of, against the whole matrix of logits."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_ops
from tests import instrumented, shipping
from tests.contract import FLOATS, assert_accurate, assert_survives_bad_arguments, cotangent
from torch_ops.ops import logits as logits_module
from torch_ops.ops import table_scan
from torch_ops.ops.logits import OUTSIDE, Logits, all_logits
from torch_ops.ops.quantile_classes import quantile_classes
from torch_ops.ops.rank_counts import rank_counts
from torch_ops.ops.table_scan import TableSums
from torch_ops.ops.table_sums import log_normalizer, table_sums, target_nll
from torch_ops.ops.topk_logits import top_classes

ALL_SUMS = ("log_sum", "entropy", "logit_sum", "softplus_sum")
# Examples, features and classes: one example, an odd few, several chunks and tiles, and no class at all.
SHAPES = [(1, 33, 1000), (7, 5, 3), (98, 17, 1201), (3, 4, 0)]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(logits_module, "block_size", lambda like, across: 60 if across >= 1024 else 500)


def make(device, shape, dtype=torch.float64, has_options=True):
    examples, features, classes = shape
    input, weight = torch.randn(examples, features) * 2, torch.randn(classes, features)
    bias = torch.randn(classes, device=device)
    bias[1::7], bias[2::11] = OUTSIDE, -torch.inf
    options = dict(
        scales=torch.rand(examples, device=device) + 0.5,
        softcap=5.0,
        unit_rows=True,
        exclude=torch.randint(-1, classes, (examples, 20), device=device),
    )
    return Logits.of(
        input.to(device, dtype), weight.to(device, dtype), bias, **options if has_options else {}
    )


def reference(logits, excludes=True):
    weight, bias = logits.weight.double(), logits.bias.double()
    products = logits.input.double() @ (F.normalize(weight) if logits.unit_rows else weight).T
    full = (products if logits.scales is None else products * logits.scales[:, None]) + bias
    if logits.softcap:
        full = torch.where(bias > -1e29, logits.softcap * (full / logits.softcap).tanh(), full)
    return full.masked_fill(is_among(logits.excluded(), full), -torch.inf) if excludes else full


def is_among(ids, full):
    classes = torch.arange(full.shape[1], device=full.device)
    return torch.zeros_like(full, dtype=torch.bool) if ids is None else (ids[:, :, None] == classes).any(1)


def assert_logits(actual, expected):
    assert_accurate(actual.clamp(min=-1e3), expected.clamp(min=-1e3))
    assert torch.equal(actual == -torch.inf, expected == -torch.inf)


@pytest.mark.kernels
@pytest.mark.parametrize("has_options", [False, True])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_passes_without_a_gradient(device, dtype, has_options):
    for shape in SHAPES:
        logits = make(device, shape, dtype, has_options)
        full, mine = reference(logits), all_logits(logits)
        assert_logits(mine, full)

        values, classes, log_sums = top_classes(logits, 5, normalizer=True)
        padded = F.pad(full, (0, 5), value=-torch.inf)
        assert_logits(values, padded.topk(5).values)
        assert_logits(values, padded.gather(1, classes % padded.shape[1]))
        assert_logits(log_sums, reference(logits, excludes=False).logsumexp(1).clamp(min=OUTSIDE))

        points = torch.rand(shape[0], 9, dtype=torch.float64, device=device)
        drawn = quantile_classes(logits, points)
        has_class = (full > -1e29).any(1)
        assert (drawn[~has_class] == -1).all()
        ends = F.pad(full[has_class].softmax(1).cumsum(1), (1, 0))
        drawn, points = drawn[has_class], points[has_class]
        assert (ends.gather(1, drawn) < points + 1e-5).all() and (
            ends.gather(1, drawn + 1) > points - 1e-5
        ).all()
        assert (full[has_class].gather(1, drawn) > -1e29).all()


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("examples", [1, 5, 97])
def test_equal_rows_tie_exactly_and_shards_add_up(device, dtype, examples):
    logits = make(device, (examples, 37, 1000), dtype)
    logits = logits._replace(weight=logits.weight[:10].repeat(100, 1), bias=logits.bias[:10].repeat(100))
    target, full = torch.randint(1000, (examples,), device=device), reference(logits, excludes=False)
    full = full[:, :10].repeat(1, 100)
    is_other = ~is_among(torch.cat([target[:, None], logits.excluded()], 1), full)
    expected = ((full >= full.gather(1, target[:, None])) & is_other).sum(1)
    counts, own = rank_counts(logits, target)
    assert torch.equal(counts, expected)

    def shard_counts(first, end):
        def held(ids):
            return torch.where((ids >= first) & (ids < end), ids - first, -1)

        rows = dict(weight=logits.weight[first:end], bias=logits.bias[first:end])
        shard = logits._replace(**rows, exclude=held(logits.exclude).sort().values)
        return rank_counts(shard, held(target), own)[0]

    assert torch.equal(shard_counts(0, 500) + shard_counts(500, 1000) + shard_counts(1000, 1000), expected)


@pytest.mark.kernels
def test_a_nan_example_has_no_class(device):
    logits = make(device, (9, 4, 800), torch.float32, has_options=False)
    logits.input[2] = torch.nan
    spoiled = torch.arange(9, device=device) == 2
    values, classes, log_sums = top_classes(logits, 2, normalizer=True)
    drawn = quantile_classes(logits, torch.rand(9, 2, device=device))
    for is_marked in (values.isnan(), classes == -1, drawn == -1, log_sums.isnan()[:, None].expand(9, 2)):
        assert torch.equal(is_marked, spoiled[:, None].expand(9, 2))
    assert rank_counts(logits, torch.zeros(9, dtype=torch.int64, device=device))[0][2] == 799


def reference_sums(logits, ids, class_weights):
    full = reference(logits, excludes=False)
    picked = F.pad(full, (0, 1)).gather(1, ids % (full.shape[1] + 1))
    is_rest = (full > -1e29) & ~is_among(ids, full) & ~is_among(logits.excluded(), full)
    rest = F.pad(full.masked_fill(~is_rest, OUTSIDE), (0, 1), value=OUTSIDE)
    log_probs = rest.log_softmax(1)
    entropy = -(log_probs.exp() * log_probs).sum(1) * is_rest.any(1)
    weighted = [full.masked_fill(~is_rest, 0) @ class_weights, is_rest.double() @ class_weights]
    return TableSums(
        picked, rest.logsumexp(1), entropy, *weighted, is_rest.sum(1), F.softplus(rest, 1, 50).sum(1)
    )


@pytest.mark.kernels
@pytest.mark.parametrize("wanted", [ALL_SUMS, ("softplus_sum",), ("entropy",)], ids="+".join)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_sums_and_their_gradients(device, dtype, wanted):
    for shape in SHAPES:
        logits = make(device, shape, dtype)._replace(unit_rows=False)
        ids = (torch.randint(shape[2] // 77 + 1, (shape[0], 3), device=device) * 77).clamp(max=shape[2] - 1)
        ids[::2, 1] = -1
        class_weights = torch.rand(shape[2], device=device).double()
        leaves = [tensor.requires_grad_() for tensor in logits.differentiable()]
        actual, expected = (
            table_sums(logits, ids, wanted, class_weights),
            reference_sums(logits, ids, class_weights),
        )
        names = ["picked", *wanted]
        for name in [*names, "weight_sum", "count"] if "logit_sum" in wanted else names:
            assert_logits(getattr(actual, name), getattr(expected, name).double())

        def gradients(sums, names=names, leaves=leaves):
            outputs = [getattr(sums, name).clamp(min=-1e3) for name in names]
            return torch.autograd.grad(outputs, leaves, [cotangent(out) for out in outputs])

        for result, exact in zip(gradients(actual), gradients(expected)):
            assert_accurate(result, exact, dtype)


def test_ids_that_repeat_count_once():
    full, ids = torch.randn(2, 6, dtype=torch.float64), torch.tensor([[4, -1, 4, 1], [-1, -1, -1, -1]])
    sums = table_sums(Logits.of(full, torch.eye(6).double(), None), ids)
    assert_close(log_normalizer(sums.picked, ids, sums.log_sum), full.logsumexp(1))
    expected = -full.log_softmax(1).gather(1, ids.clamp(min=0)) * (ids >= 0)
    assert_close(target_nll(sums.picked, ids, sums.log_sum), expected)


@pytest.mark.parametrize("threads", [3, 8])
def test_any_number_of_threads(threads):
    """Tall batches go in several waves, and threads share examples as well as classes."""

    def run(logits):
        leaves = [logits.input.requires_grad_(), logits.weight.requires_grad_()]
        target = torch.arange(len(logits.input)) % 100 * 7
        log_sum = table_sums(logits._replace(unit_rows=False), target[:, None]).log_sum
        with torch.no_grad():
            drawn = quantile_classes(logits, torch.full((len(target), 1), 0.3, dtype=torch.float64))
            exact = top_classes(logits, 3)[0], rank_counts(logits, target)[0], drawn
        return log_sum, *torch.autograd.grad(log_sum.sum(), leaves), *exact

    before = torch.get_num_threads()
    for logits in (make("cpu", (1100, 8, 3000)), make("cpu", (500, 8, 700))):
        try:
            torch.set_num_threads(threads)
            actual = run(logits)
            torch.set_num_threads(1)
            assert_close(actual, run(logits))
        finally:
            torch.set_num_threads(before)


@pytest.mark.kernels
def test_kernels_survive_bad_arguments_through_torch_ops():
    logits, ids = make("cpu", (8, 4, 10), torch.float32), torch.randint(10, (8, 2))

    kept, gradients = (
        torch.ones(8, 10),
        dict(weighted_rows=torch.ones(8, 4), grad_weight=torch.ones(10, 4), grad_bias=torch.ones(10)),
    )
    wanted, class_weights, upstream = list(ALL_SUMS), torch.ones(10), torch.ones(8, 5)

    def run():
        if instrumented.KIND == "emulated":
            options = dict(upstream=upstream, gain=1.0, weights=kept)
            table_scan._chunk_sums(*logits, torch.ones(8, 10), 0, ids, class_weights, wanted, **options)
            return
        all_logits(logits)
        top_classes(logits, 2)
        rank_counts(logits, ids[:, 0])
        quantile_classes(logits, torch.rand(8, 2))
        *_, factors = table_scan.scan(
            *logits, ids, class_weights, wanted, upstream, weights_rows=True, kept=kept
        )
        table_scan.add_gradients(
            *logits, kept, factors, torch.ones(8), ids, torch.ones(8, 2), add=True, **gradients
        )

    assert_survives_bad_arguments(run)


@pytest.mark.parametrize("check", [shipping.check_onnx, shipping.check_portable])
def test_runs_without_the_library(check):
    def serve(layer, input, exclude):
        logits = Logits.of(input, layer.weight, layer.bias, scales=2.0, softcap=9.0, unit_rows=True)
        best = torch_ops.topk_logits(input, layer.weight, layer.bias, 3, exclude=exclude)
        return all_logits(logits), *top_classes(logits, 2, normalizer=True), *best

    def inputs(batch):
        return torch.randn(batch, 2, 4), torch.randint(-1, 20, (batch, 1, 5))

    spoiled = inputs(4)
    spoiled[0][1] = torch.nan
    check(shipping.Serving(torch.nn.Linear(4, 20), serve), inputs(3), inputs(7), inputs(1), spoiled)
