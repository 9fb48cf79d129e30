import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests import golden_files
from tests.contract import FLOATS, OperatorContract, assert_accurate
from torch_ops import Candidates, nce_loss, negative_sampling_loss, sampled_logits, sampled_softmax_loss

LOSSES = [nce_loss, sampled_softmax_loss, negative_sampling_loss]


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


@pytest.mark.parametrize("shape", [(5,), (2, 3, 5)])
def test_sampled_logits_pick_from_the_full_matrix(device, shape):
    input, ids = torch.randn(2, 3, 4, device=device), torch.randint(50, shape, device=device)
    table = [torch.randn(size, device=device, requires_grad=True) for size in ((50, 4), (50,))]
    actual, expected = (
        sampled_logits(input, ids, *table, sparse=True),
        F.linear(input, *table).gather(2, ids.expand(2, 3, 5)),
    )
    assert_close(actual, expected)
    for grad, wanted in zip(
        torch.autograd.grad(actual.sum(), table), torch.autograd.grad(expected.sum(), table)
    ):
        assert_close(grad.to_dense(), wanted)
        assert grad._indices()[0].tolist() == ids.unique().tolist()


def slow_loss(loss, logits, targets, negatives):
    """`targets` and `negatives` are lists of (class, log count)."""

    def corrected(pairs):
        counted = loss is not negative_sampling_loss
        return [logits[label] - (count if counted and count > -math.inf else 0) for label, count in pairs]

    true, noise = corrected(targets), corrected(negatives)
    if loss is sampled_softmax_loss:
        return torch.stack(true + noise).exp().sum().log() - sum(true) / len(true)
    return sum((-z).exp().log1p() for z in true) + sum(z.exp().log1p() for z in noise)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(24))
def test_equals_a_slow_loop(device, seed):
    torch.manual_seed(seed)
    loss, shared, sparse, removes = LOSSES[seed % 3], seed % 2, seed // 2 % 2, seed // 4 % 2
    features, count, dtype = [1, 7, 16, 50, 130][seed % 5], [1, 5, 37, 0][seed // 6], FLOATS[seed % 7 % 4]
    target = torch.randint(40, (2, 3, 1 + seed % 5 % 3))
    target[torch.rand(target.shape) < 0.3], target[0, 0, 0], target[0, 1] = -100, 3, -100
    negatives = torch.randint(40, (count,) if shared else (2, 3, count))
    counts = [torch.randn(ids.shape).masked_fill(ids % 7 == 0, -math.inf) for ids in (negatives, target)]
    mask, scale = torch.rand(2, 3, count) < 0.6, torch.rand(2, 3)
    exact = [
        (torch.randn(s) / 2).to(dtype).double().requires_grad_()
        for s in ((2, 3, features), (40, features), (40,))
    ]

    losses, used = [], set()
    for at in torch.cartesian_prod(torch.arange(2), torch.arange(3)).tolist():
        at, where = tuple(at), () if shared else tuple(at)
        true = [pair for pair in zip(target[at].tolist(), counts[1][at].tolist()) if pair[0] >= 0]
        noise = zip(negatives[where].tolist(), counts[0][where].tolist(), mask[at])
        noise = [(label, c) for label, c, kept in noise if kept and not (removes and label in target[at])]
        if true:
            losses.append(scale[at] * slow_loss(loss, exact[1] @ exact[0][at] + exact[2], true, noise))
            used |= {label for label, _ in true + noise}
    expected = sum(losses) / len(losses)

    input, weight, bias = leaves = [t.detach().to(device, dtype, copy=True).requires_grad_() for t in exact]
    input.detach()[0, 1] = torch.nan  # It is ignored.
    candidates = Candidates(*(t.to(device) for t in (negatives, *counts, mask)))
    options = dict(remove_accidental_hits=bool(removes), sample_weight=scale.to(device), sparse=bool(sparse))
    actual = loss(input, target.to(device), weight, bias, candidates, multi_target=True, **options)
    if not count and loss is sampled_softmax_loss and target.shape[2] == 1:
        assert actual == 0
        return
    assert_accurate(actual, expected)
    grads = torch.autograd.grad(actual, leaves)
    for grad, wanted in zip(grads, torch.autograd.grad(expected, exact)):
        assert_accurate(grad, wanted)
    assert not sparse or all(grad._indices()[0].tolist() == sorted(used) for grad in grads[1:])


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


# TensorFlow's NCE gives several targets soft labels, and its removal of hits drops only one copy.
SAME_AS_TENSORFLOW = [
    n for n in golden_files.names("tf_*") if "nce_true2" not in n and "remove1_repeated" not in n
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
