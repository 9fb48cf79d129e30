import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_ops
from tests import golden_files
from tests.contract import FLOATS, OperatorContract, assert_accurate
from torch_ops import (
    Candidates,
    LogUniformSampler,
    nce_loss,
    negative_sampling_loss,
    sampled_logits,
    sampled_sigmoid_loss,
    sampled_softmax_loss,
)
from torch_ops.sampling.candidates import renumbered

LOSSES = [nce_loss, sampled_softmax_loss, negative_sampling_loss, sampled_sigmoid_loss]


class TestNcePerExample(OperatorContract):
    differentiable = ("input", "weight", "bias")
    per_example = ("input", "target", "negatives", "negative_log_count", "target_log_count", "mask")
    is_loss = inductor = True
    loss, targets = staticmethod(nce_loss), ()

    def arguments(self, examples, dtype):
        target = torch.randint(13, (examples, *self.targets))
        target[1:2] = -100
        shape = (examples, 4) if "negatives" in self.per_example else (4,)
        return {
            "input": torch.randn(examples, 7).to(dtype),
            "target": target,
            "weight": torch.randn(13, 7).to(dtype),
            "bias": torch.randn(13).to(dtype),
            "negatives": torch.randint(13, shape),
            "negative_log_count": torch.randn(shape),
            "target_log_count": torch.randn(target.shape),
            "mask": torch.rand(examples, 4) < 0.8,
        }

    def call(self, input, target, weight, bias, **candidates):
        options = dict(multi_target=bool(self.targets), reduction="none")
        return self.loss(input, target, weight, bias, Candidates(**candidates), **options)


class TestSoftmaxShared(TestNcePerExample):
    per_example = ("input", "target", "target_log_count", "mask")
    loss, targets = staticmethod(sampled_softmax_loss), (2,)


class TestNegativeSamplingShared(TestSoftmaxShared):
    loss, targets, inductor = staticmethod(negative_sampling_loss), (), False


class TestSigmoidPerSequenceWithExclude(OperatorContract):
    differentiable = ("input", "weight", "bias")
    per_example = ("input", "target", "negatives", "negative_log_count", "exclude")
    is_loss = True

    def arguments(self, examples, dtype):
        target = torch.randint(13, (examples, 3, 2))
        target[1:2, 1] = -100
        return {
            "input": torch.randn(examples, 3, 7).to(dtype),
            "target": target,
            "weight": torch.randn(13, 7).to(dtype),
            "bias": torch.randn(13).to(dtype),
            "negatives": torch.randint(13, (examples, 1, 4)),
            "negative_log_count": torch.randn(examples, 1, 4),
            "exclude": torch.randint(-1, 13, (examples, 1, 5)),
        }

    def call(self, input, target, weight, bias, exclude, **candidates):
        options = dict(multi_target=True, calibration=0.75, exclude=exclude, reduction="none")
        return sampled_sigmoid_loss(input, target, weight, bias, Candidates(**candidates), **options)


class TestLogitsPerExample(OperatorContract):
    differentiable = ("input", "weight", "bias")
    per_example = ("input", "ids")
    is_loss = True

    def arguments(self, examples, dtype):
        reals = {"input": (examples, 7), "weight": (9, 7), "bias": (9, 1)}
        ids = torch.randint(9, (examples, 4) if "ids" in self.per_example else (4,))
        return {name: torch.randn(shape).to(dtype) for name, shape in reals.items()} | {"ids": ids}

    def call(self, **arguments):
        return sampled_logits(**arguments)


class TestLogitsShared(TestLogitsPerExample):
    per_example = ("input",)


@pytest.mark.parametrize("shape", [(5,), (2, 3, 5), (2, 1, 5), (1, 3, 5), (2, 1, 45_000)])
def test_sampled_logits_pick_from_the_full_matrix(device, shape):
    input, ids = torch.randn(2, 3, 4, device=device), torch.randint(50, shape, device=device)
    table = [torch.randn(size, device=device, requires_grad=True) for size in ((50, 4), (50,))]
    actual, expected = (
        sampled_logits(input, ids.int(), *table, sparse=True),
        F.linear(input, *table).gather(2, ids.expand(2, 3, -1)),
    )
    assert_close(actual, expected)
    for grad, wanted in zip(
        torch.autograd.grad(actual.sum(), table), torch.autograd.grad(expected.sum(), table)
    ):
        assert_close(grad.to_dense(), wanted, rtol=1e-4, atol=1e-5)
        assert grad._indices()[0].tolist() == ids.unique().tolist()


def slow_loss(loss, logits, targets, negatives, calibration=1):
    """`targets` and `negatives` are lists of (class, log count)."""

    def corrected(pairs):
        counted = loss in (nce_loss, sampled_softmax_loss)
        return [logits[label] - (count if counted and count > -math.inf else 0) for label, count in pairs]

    true, noise = corrected(targets), corrected(negatives)
    if loss is sampled_softmax_loss:
        return sum(torch.stack([z, *noise]).logsumexp(0) - z for z in true) / len(true)
    weights = [
        1 / (1 - calibration + calibration * (math.exp(count) or 1)) if loss is sampled_sigmoid_loss else 1
        for _, count in negatives
    ]
    return sum((-z).exp().log1p() for z in true) + sum(w * z.exp().log1p() for w, z in zip(weights, noise))


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(64))
def test_equals_a_slow_loop(device, seed):
    torch.manual_seed(seed)
    loss, sparse, dtype = LOSSES[seed % 4], bool(seed % 3), FLOATS[seed % 7 % 4]
    features, count = [1, 7, 16, 30, 100][seed % 5], [1, 5, 37, 0][seed // 16]
    shapes = [(), (2, 3), (2, 1), (1, 3), (1, 1), (3,)]
    count_shape, mask_shape, exclude_shape = (shapes[i] for i in torch.randint(6, (3,)))
    is_sigmoid = loss is sampled_sigmoid_loss
    options = (
        dict(calibration=[1, 0.75, 0][seed % 3]) if is_sigmoid else dict(remove_accidental_hits=seed % 5 < 2)
    )
    removes_hits = is_sigmoid or options["remove_accidental_hits"]

    target = torch.randint(40, (2, 3, 1 + seed % 5 % 3))
    target[torch.rand(target.shape) < 0.3], target[0, 0, 0], target[0, 1] = -100, 3, -100
    negatives = torch.randint(40, (*shapes[seed // 4 % 4], count))
    counts = [torch.randn(shape) for shape in ((*count_shape, count), target.shape)]
    counts = [values.masked_fill(values > 1, -math.inf) for values in counts]
    mask, scale = torch.rand(*mask_shape, count) < 0.7, torch.rand(2, 3)
    exclude = torch.randint(-1, 40, (*exclude_shape, [0, 1, 20][seed % 11 % 3]))
    exact = [
        (torch.randn(s) / 2).to(dtype).double().requires_grad_()
        for s in ((2, 3, features), (40, features), (40,))
    ]

    losses, used = [], set()
    for at in itertools.product(range(2), range(3)):
        rows = (target, counts[1], negatives, counts[0], mask, exclude)
        labels, label_counts, drawn, drawn_counts, kept, seen = (
            t.expand(2, 3, -1)[at].tolist() for t in rows
        )
        true = [pair for pair in zip(labels, label_counts) if pair[0] >= 0]
        noise = [
            (label, log_count)
            for label, log_count, is_kept in zip(drawn, drawn_counts, kept)
            if is_kept and not (removes_hits if label in labels else label in seen)
        ]
        if true or is_sigmoid:
            logits = exact[1] @ exact[0][at] + exact[2]
            losses.append(scale[at] * slow_loss(loss, logits, true, noise, options.get("calibration")))
            used |= {label for label, _ in true + noise}
    expected = sum(losses) / len(losses)

    input, weight, bias = leaves = [t.detach().to(device, dtype, copy=True).requires_grad_() for t in exact]
    if not is_sigmoid:
        input.detach()[0, 1] = torch.nan  # It is ignored.
    id_dtype = torch.int32 if seed % 6 == 0 else torch.int64
    target, negatives, exclude = (ids.to(device, id_dtype) for ids in (target, negatives, exclude))
    candidates = Candidates(negatives, *(t.to(device) for t in (*counts, mask)))
    options |= dict(exclude=exclude if exclude.numel() or seed % 2 else None, sample_weight=scale.to(device))
    actual = loss(input, target, weight, bias, candidates, multi_target=True, sparse=sparse, **options)
    assert_accurate(actual, expected)
    grads = torch.autograd.grad(actual, leaves)
    for grad, wanted in zip(grads, torch.autograd.grad(expected, exact)):
        assert_accurate(grad, wanted)
    assert not sparse or all(grad._indices()[0].tolist() == sorted(used) for grad in grads[1:])


@pytest.mark.kernels
@pytest.mark.parametrize("pattern", [(2, 1, 2, 1, 2), (1, 3, 1, 3, 1), (2, 3, 1, 1, 1), (1, 3, 2, 3, 2)])
def test_rows_broadcast_over_any_dimensions(device, pattern):
    examples = (2, 3, 2, 3, 2)
    input, target = torch.randn(*examples, 4, device=device), torch.randint(20, examples, device=device)
    weight, ids = torch.randn(20, 4, device=device), torch.randint(20, (2, *pattern, 6), device=device)
    rows = [ids[0], torch.randn(ids[0].shape, device=device), ids[1] > 3, ids[1]]

    def losses(input, target, negatives, log_count, mask, exclude):
        candidates = Candidates(negatives, log_count, None, mask)
        return nce_loss(input, target, weight, None, candidates, exclude=exclude, reduction="none")

    expanded = [tensor.expand(*examples, 6) for tensor in rows]
    expected = losses(input.flatten(0, -2), target.flatten(), *(t.flatten(0, -2) for t in expanded))
    assert_close(losses(input, target, *rows), expected.view(examples))
    assert_close(losses(input, target, *expanded), expected.view(examples))


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(12))
def test_large_reduced_losses_equal_those_of_each_example(device, seed):
    """On the CPU they take another route, which sums the table's gradient during the forward pass."""
    torch.manual_seed(seed)
    loss, dtype, reduction = LOSSES[seed % 4], FLOATS[seed % 3], ["mean", "sum"][seed // 3 % 2]
    examples, shape = ((3, 111), (127,)) if seed < 6 else ((13, 9), (13, 1, 127))
    target = torch.randint(300, examples).masked_fill(torch.rand(examples) < 0.2, -100)
    values = [(torch.randn(size) / 3).to(dtype) for size in ((*examples, 33), (300, 33), (300,))]
    values[0][target < 0] = torch.nan
    rows = [
        torch.randint(300, shape),
        torch.randn(shape),
        torch.randn(examples),
        torch.rand(*examples, 127) < 0.9,
    ]
    scale = torch.rand(examples) if seed % 5 < 3 else None
    trained = [[0, 1, 2], [0, 1, 2], [1], [2], [0]][seed % 5]

    def results(device, dtype, reduction):
        input, weight, bias = tensors = [value.to(device, dtype, copy=True) for value in values]
        leaves = [tensors[i].requires_grad_() for i in trained]
        options = dict(sample_weight=scale if scale is None else scale.to(device), reduction=reduction)
        candidates = Candidates(*(tensor.to(device) for tensor in rows))
        total = loss(input, target.to(device), weight, bias, candidates, **options).sum()
        return total, *torch.autograd.grad(3 * total, leaves)

    with torch_ops.use_backend("aten"):
        expected = results("cpu", torch.float64, "none")
    for actual, wanted in zip(results(device, dtype, reduction), expected):
        assert_accurate(actual, wanted / ((target >= 0).sum() if reduction == "mean" else 1))


def test_bad_shapes_and_options_are_named(cpu):
    input, target, weight = torch.zeros(3, 3, 2), torch.zeros(3, 3).long(), torch.zeros(5, 2)
    negatives = torch.ones(4).long()

    def call(target=target, calibration=1, exclude=None, **changes):
        candidates = Candidates(negatives)._replace(**changes)
        sampled_sigmoid_loss(
            input, target, weight, None, candidates, calibration=calibration, exclude=exclude
        )

    for error, message, arguments in [
        (ValueError, "multi_target=True", dict(target=target[..., None])),
        (ValueError, r"exclude must have a shape that broadcasts to \(3, 3,", dict(exclude=target[:2, None])),
        (ValueError, "exclude of shape .* first or the last", dict(exclude=target)),
        (ValueError, "mask must have a shape that broadcasts", dict(mask=torch.ones(3, 1, 5).bool())),
        (ValueError, "negative_log_count must have a shape", dict(negative_log_count=torch.ones(2, 1, 4))),
        (ValueError, "negatives must have a shape", dict(negatives=negatives[0])),
        (IndexError, r"exclude must be in \[0, 5\), got 5", dict(exclude=torch.tensor([0, 5]))),
        (IndexError, r"exclude must be in \[0, 5\), got -2", dict(exclude=torch.tensor([-1, -2]))),
        (IndexError, "negatives must be in", dict(negatives=-negatives, exclude=torch.tensor([-1, 1]))),
        (ValueError, r"calibration must be in \[0, 1\]", dict(calibration=1.5)),
        (ValueError, "calibration must be in", dict(calibration=math.nan)),
        (TypeError, "calibration must be a number", dict(calibration="1")),
    ]:
        with pytest.raises(error, match=message):
            call(**arguments)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(70,), (3, 1, 70)])
@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("loss", [nce_loss, sampled_softmax_loss])
def test_half_products_are_as_accurate_as_plain_pytorch(device, loss, dtype, is_autocast, shape):
    target, negatives = torch.randint(200, (3, 99), device=device), torch.randint(200, shape, device=device)
    scale = torch.rand(3, 99, device=device) if is_autocast == (len(shape) == 1) else None
    values = [torch.randn(size, device=device) / 2 for size in ((3, 99, 65), (200, 65), (200,))]
    values = values if is_autocast else [value.to(dtype) for value in values]

    def ours(input, weight, bias, reduction):
        return loss(
            input, target, weight, bias, Candidates(negatives), sample_weight=scale, reduction=reduction
        )

    def plain(input, weight, bias, reduction):
        true = (input * weight[target]).sum(2) + bias[target]
        noise = torch.baddbmm(bias[negatives], input, weight[negatives].view(-1, 70, 65).expand(3, -1, -1).mT)
        logits = torch.cat([true[..., None], noise], 2).to(torch.promote_types(input.dtype, torch.float32))
        losses = (F.softplus(logits).sum(2) if loss is nce_loss else logits.logsumexp(2)) - logits[..., 0]
        losses = losses if scale is None else losses * scale
        return losses if reduction == "none" else losses.mean()

    def results(function, values, is_autocast):
        leaves = [value.detach().requires_grad_() for value in values]
        with torch.autocast(device, dtype, enabled=is_autocast):
            losses, mean = function(*leaves, "none"), function(*leaves, "mean")
        return losses, *torch.autograd.grad(losses.mean(), leaves), *torch.autograd.grad(mean, leaves)

    exact = results(plain, [value.double() for value in values], False)
    for actual, baseline, wanted in zip(
        results(ours, values, is_autocast), results(plain, values, is_autocast), exact
    ):
        assert (actual - wanted).norm() <= (baseline - wanted).norm()


def loss_on_logits(loss, logits, target, negatives, device, counts=(None, None), **options):
    """The losses of examples whose logits are all `logits`, and the gradient of their sum in those."""
    bias = torch.tensor(logits, dtype=torch.float32, device=device, requires_grad=True)
    target, negatives = torch.tensor(target, device=device), torch.tensor(negatives, device=device)
    counts = [None if count is None else torch.tensor([math.log(count)], device=device) for count in counts]
    input, weight = bias.new_zeros(len(target), 1), bias.new_zeros(len(logits), 1)
    options |= dict(multi_target=target.dim() == 2, reduction="none")
    losses = loss(input, target, weight, bias, Candidates(negatives, *counts), **options)
    return losses.tolist(), torch.autograd.grad(losses.sum(), bias)[0].tolist()


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("loss", "logits", "target", "negatives", "options", "expected"),
    [
        (sampled_softmax_loss, [1, 2, 3], [2], [0, 1], {}, [0.407606]),
        (sampled_softmax_loss, [0, 0], [0], [1], dict(counts=(0.25, 0.5)), [1.098612]),
        (nce_loss, [2, 2, 0], [[0, 1]], [2], {}, [0.947003]),
        (negative_sampling_loss, [0] * 4, [[0, 1], [2, -100]], [3], {}, [2.079442, 1.386294]),
        (sampled_softmax_loss, [1, 2, 0], [[0, 1]], [2], {}, [0.220095]),
        (sampled_sigmoid_loss, [0, 0], [[0], [-100]], [1], dict(counts=(0.25, None)), [3.465736, 2.772589]),
        (
            sampled_sigmoid_loss,
            [0, 0],
            [0, -100],
            [1],
            dict(counts=(0.2, None), calibration=0.75),
            [2.426015, 0.0],
        ),
        (sampled_sigmoid_loss, [0], [0], [0], {}, [0.693147]),
        (nce_loss, [0], [0], [0], {}, [1.386294]),
        (nce_loss, [0], [0], [0], dict(remove_accidental_hits=True), [0.693147]),
    ],
)
def test_known_values(device, loss, logits, target, negatives, options, expected):
    assert_close(
        loss_on_logits(loss, logits, target, negatives, device, **options)[0], expected, rtol=0, atol=1e-6
    )


@pytest.mark.kernels
@pytest.mark.parametrize("negatives", [[1], [[1]]])
@pytest.mark.parametrize("loss", LOSSES)
def test_extreme_logits(device, loss, negatives):
    assert loss_on_logits(loss, [-300, 300], [0], negatives, device) == ([600], [-1, 1])
    tail = math.exp(-60 if loss is sampled_softmax_loss else -30)
    expected = [tail if loss is sampled_softmax_loss else 2 * tail], [-tail, tail]
    assert_close(loss_on_logits(loss, [30, -30], [0], negatives, device), expected, rtol=1e-6, atol=0)


@pytest.mark.kernels
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("target", [[0], [[0, 0, -100]]])
@pytest.mark.parametrize("loss", LOSSES)
def test_infinite_logits(device, loss, target, is_shared):
    def result(logits):
        losses, grads = loss_on_logits(loss, logits, target, [1, 2] if is_shared else [[1, 2]], device)
        return losses + grads

    inf, half, is_softmax = math.inf, math.log(2), loss is sampled_softmax_loss
    terms = 1 if is_softmax or target == [0] else 2
    cases = [
        ([0, -inf, -inf], [0, 0, 0, 0] if is_softmax else [terms * half, -terms / 2, 0, 0]),
        ([inf, -inf, -inf], [0, 0, 0, 0]),
        ([-inf, -inf, -inf], [inf, -terms, 0, 0]),
        ([-inf, 0, -inf], [inf, -terms, 1 if is_softmax else 0.5, 0]),
        ([inf, 0, -inf], [0, 0, 0, 0] if is_softmax else [half, 0, 0.5, 0]),
        # A negative at inf has overflowed, and `cross_entropy` gives NaN for that too.
        ([0, inf, 0], [math.nan] * 4 if is_softmax else [inf, -terms / 2, 1, 0.5]),
    ]
    for logits, expected in cases:
        assert_close(result(logits), [float(value) for value in expected], rtol=0, atol=1e-6, equal_nan=True)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(2,), (1, 2)])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_dropped_negative_may_have_any_log_count(device, loss, shape):
    input, weight = torch.randn(1, 3, device=device, requires_grad=True), torch.randn(5, 3, device=device)
    negatives, counts = torch.tensor([1, -1], device=device), torch.tensor([0.5, math.nan], device=device)
    padded = Candidates(negatives.view(shape), counts.view(shape), mask=negatives >= 0)
    actual, expected = (
        loss(input, negatives[:1] + 1, weight, None, candidates)
        for candidates in (padded, Candidates(negatives[:1], counts[:1]))
    )
    assert_close(
        (actual, torch.autograd.grad(actual, input)), (expected, torch.autograd.grad(expected, input))
    )


def test_log_counts_have_gradients(device):
    arguments = TestNcePerExample().make(device, torch.float64)
    counts = [
        arguments[name].double().requires_grad_() for name in ("negative_log_count", "target_log_count")
    ]
    assert torch.autograd.gradcheck(
        lambda a, b: TestNcePerExample().call(**arguments | dict(negative_log_count=a, target_log_count=b)),
        counts,
    )


@pytest.mark.kernels
@pytest.mark.parametrize("bad", [-1, 5])
@pytest.mark.parametrize("shape", [(1,), (1, 1)])
def test_ids_out_of_range(cpu, bad, shape):
    input, weight, good, wrong = (
        torch.zeros(1, 2),
        torch.zeros(5, 2),
        torch.zeros(shape).long(),
        torch.full(shape, bad),
    )
    with pytest.raises(IndexError, match=rf"negatives must be in \[0, 5\), got {bad}"):
        nce_loss(input, good.view(1), weight, None, Candidates(wrong))
    with pytest.raises(IndexError, match="target must be in"):
        nce_loss(input, wrong.view(1), weight, None, Candidates(good))
    with pytest.raises(IndexError, match="ids must be in"):
        sampled_logits(input, wrong, weight)
    padded = Candidates(wrong, mask=torch.tensor([[False]]))
    assert_close(nce_loss(input, good.view(1), weight, None, padded).item(), math.log(2), rtol=1e-6, atol=0)


@pytest.mark.parametrize("ignore_index", [-100, 0, 2])
@pytest.mark.parametrize("shape", [(6,), (4, 6)])
def test_compact_stands_in_for_the_whole_table(device, shape, ignore_index):
    input, weight = torch.randn(4, 3, device=device), torch.randn(99, 3, device=device, requires_grad=True)
    target = torch.tensor([7, ignore_index, 98, 1], device=device)
    candidates = Candidates(torch.randint(99, shape, device=device), torch.randn(shape, device=device))
    ids, new_target, renumbered = candidates.compact(target, ignore_index=ignore_index)
    assert set(ids.tolist()) == {7, 98, 1, *candidates.negatives.flatten().tolist()}
    expected = sampled_softmax_loss(input, target, weight, None, candidates, ignore_index=ignore_index)
    actual = sampled_softmax_loss(input, new_target, weight[ids], None, renumbered, ignore_index=ignore_index)
    assert_close(
        (actual, torch.autograd.grad(actual, weight)), (expected, torch.autograd.grad(expected, weight))
    )


def test_a_loss_does_not_ignore_what_compact_has_renumbered_to_its_padding():
    ids, target, candidates = Candidates(torch.tensor([8, 9])).compact(torch.tensor([5, 7]))
    with pytest.raises(ValueError, match="ignore_index=0 must be given to `compact` too"):
        nce_loss(torch.ones(2, 3), target, torch.ones(len(ids), 3), None, candidates, ignore_index=0)


@pytest.mark.parametrize("is_sigmoid", [False, True])
@pytest.mark.parametrize("route", ["compact", "distinct", "slots"])
def test_renumbering_keeps_what_is_dropped_by_id(device, route, is_sigmoid):
    input, weight = torch.randn(2, 3, 4, device=device), torch.randn(12, 4, device=device)
    target, negatives, exclude = (
        torch.randint(12, s, device=device) for s in ((2, 3, 2), (2, 1, 6), (2, 1, 5))
    )
    target[0, 1] = -100
    loss = sampled_sigmoid_loss if is_sigmoid else sampled_softmax_loss
    options = dict(multi_target=True, exclude=exclude)
    expected = loss(input, target, weight, None, Candidates(negatives), **options)
    if route == "compact":
        ids, target, candidates = Candidates(negatives).compact(target, **options)
    else:
        options |= dict(ignore_index=-100, distinct=route == "distinct", is_sigmoid=is_sigmoid)
        ids, target, candidates = renumbered(target, Candidates(negatives), 12, **options)
    ignore_index = -100 if route == "compact" else -1
    actual = loss(input, target, weight[ids], None, candidates, multi_target=True, ignore_index=ignore_index)
    assert_close(actual, expected)


def fitted_biases(loss, draw_targets, **options):
    """The logits that `loss` learns for 2,000 classes from 64 negatives, averaged over the later steps."""
    sampler, bias = LogUniformSampler(2000), torch.full((2000,), -8.0, requires_grad=True)
    optimizer, total = torch.optim.Adagrad([bias], 1), 0
    for step in range(600):
        target = draw_targets()
        candidates = sampler.candidates(target, 64, shared=False, multi_target=True)
        optimizer.zero_grad()
        loss(
            torch.zeros(128, 0), target, torch.zeros(2000, 0), bias, candidates, multi_target=True, **options
        ).backward()
        optimizer.step()
        total = total + bias.detach() * (step >= 300)
    return total / 300


def test_softmax_learns_the_distribution_of_several_targets_over_the_rest():
    truth, exclude = torch.tensor([0.6, 0.2, 0.1, 0.05, 0.05]), torch.tensor([0, 3])

    def draw_targets():
        return torch.tensor([1, 2, 4, 5, 6])[torch.multinomial(truth, 256, replacement=True)].view(128, 2)

    logits = fitted_biases(sampled_softmax_loss, draw_targets, exclude=exclude)
    assert (logits[exclude] == -8).all()
    assert_close(
        logits.index_fill(0, exclude, -math.inf).softmax(0)[[1, 2, 4, 5, 6]], truth, rtol=0, atol=0.02
    )


def test_sigmoid_learns_each_labels_probability():
    truth = torch.tensor([0.7, 0.3, 0.1, 0.02])

    def draw_targets():
        return torch.where(torch.rand(128, 4) < truth, torch.tensor([0, 10, 20, 300]), -100)

    chances = fitted_biases(sampled_sigmoid_loss, draw_targets).sigmoid()
    assert_close(chances[[0, 10, 20, 300]], truth, rtol=0.15, atol=0)
    assert chances.sum() < truth.sum() + 0.05


@pytest.mark.parametrize("name", golden_files.names("tf_sampled_softmax_true2_*"))
def test_several_targets_have_a_denominator_each(device, name):
    """TensorFlow has one for all, so only its inputs serve here."""
    case = golden_files.load(name, device)
    leaves = [case[key].requires_grad_() for key in ("input", "weight", "bias")]
    input, weight, bias = leaves
    noise_counts, true_counts = (case[f"{key}_expected_count"].double().log() for key in ("sampled", "true"))
    target, negatives, removes = case["label"], case["sampled"], bool(case["remove_accidental_hits"])
    candidates = Candidates(negatives, noise_counts, true_counts)
    options = dict(multi_target=True, remove_accidental_hits=removes, reduction="none")
    actual = sampled_softmax_loss(input, target, weight, bias, candidates, **options)

    logits = F.linear(input, weight, bias)
    true, noise = logits.gather(1, target) - true_counts, logits[:, negatives] - noise_counts
    noise = noise.masked_fill((negatives == target[..., None]).any(1) & removes, -math.inf)
    expected = (torch.logaddexp(true, noise.logsumexp(1, keepdim=True)) - true).mean(1)
    assert (expected < case["loss"]).all()
    for result, wanted in zip(
        (actual, *torch.autograd.grad(actual, leaves, case["grad_output"])),
        (expected, *torch.autograd.grad(expected, leaves, case["grad_output"])),
    ):
        assert_close(result, wanted, rtol=0, atol=1e-11)


# TensorFlow's NCE gives several targets soft labels, and its removal of hits drops only one copy.
SAME_AS_TENSORFLOW = [
    n for n in golden_files.names("tf_*") if "true2" not in n and "remove1_repeated" not in n
]


@pytest.mark.parametrize("name", SAME_AS_TENSORFLOW)
def test_tensorflow_vectors(device, name):
    case = golden_files.load(name, device)
    leaves = {key: case[key].requires_grad_() for key in ("input", "weight", "bias")}
    counts = (case[f"{key}_expected_count"].double().log() for key in ("sampled", "true"))
    options = dict(candidates=Candidates(case["sampled"], *counts), multi_target=True, reduction="none")
    options |= dict(target=case["label"], remove_accidental_hits=bool(case["remove_accidental_hits"]))
    losses = (
        [sampled_softmax_loss]
        if "softmax" in name
        else [nce_loss, negative_sampling_loss][: 1 + ("unit" in name)]
    )
    for loss in losses:
        actual = loss(**leaves, **options)
        assert_close(actual, case["loss"], rtol=0, atol=1e-11)
        for key, grad in zip(leaves, torch.autograd.grad(actual, list(leaves.values()), case["grad_output"])):
            assert_close(grad, case[f"grad_{key}"], rtol=0, atol=1e-11)
