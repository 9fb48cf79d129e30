"""What the heads with a row per class share: classes outside the model, exclusion, and the ways in and out."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.contract import assert_accurate
from tests.test_heads import HEADS, trained
from torch_ops import (
    NCE,
    FullSoftmax,
    InBatchSampler,
    LogUniformSampler,
    NegativeSampling,
    SampledSigmoid,
    SampledSoftmax,
    UniformSampler,
    UnigramSampler,
    optim,
)

SAMPLED = [NCE, SampledSoftmax, NegativeSampling]
each_class = pytest.mark.parametrize("make", [*SAMPLED, FullSoftmax])
each_kind = pytest.mark.parametrize("kind", [kind for kind in HEADS if kind != "tree"])


@pytest.mark.parametrize("make", [*SAMPLED, SampledSigmoid])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "sampler",
    [UnigramSampler([1, 0, 2, 0, 3]), LogUniformSampler(5, exclude=[1, 3]), InBatchSampler([1, 0, 2, 0, 3])],
)
def test_a_class_that_is_never_drawn_is_outside_the_model(device, make, bias, sampler):
    head, input = make(4, 5, sampler=sampler, bias=bias, device=device), 30 * torch.rand(6, 4, device=device)
    for parameter in head.parameters():
        parameter.detach().normal_()[1::2] = 1e6
    log_prob = head.log_prob(input)
    assert (log_prob[:, 1::2] == -math.log(5) - 20).all()
    values, classes = head.topk(input, 6)
    assert (
        (classes[:, :3] % 2 == 0).all() and (classes[:, 3:5] % 2 == 1).all() and (classes[:, 5] == -1).all()
    )
    assert (values.diff() <= 0).all() and values[:, :5].isfinite().all()
    assert_close(values[:, :3], log_prob.gather(1, classes[:, :3]))
    assert torch.equal(head.predict(input), classes[:, 0])
    assert torch.equal((head.query_vectors(input) @ head.index_vectors().T).topk(3).indices, classes[:, :3])
    target = torch.tensor([0, 1, 2, 3, 4, -100], device=device)
    assert head.rank(input, target)[[1, 3]].tolist() == [4, 4]
    assert_close(head.to_linear()(input).softmax(1), head.logits(input).softmax(1))
    nll = head.nll(input, target)
    assert nll.max() < 1000 and not torch.autograd.grad(nll.sum(), head.weight)[0][1::2].any()
    if make is not SampledSigmoid:
        assert_close(nll, F.nll_loss(log_prob, target, reduction="none"))
        assert_close(log_prob.exp().sum(1), torch.ones(6, device=device))
        assert (head.sample(input, 100) % 2 == 0).all()


@each_kind
@pytest.mark.parametrize("bias", [True, False])
def test_index_vectors_and_logits_have_the_heads_distribution(device, kind, bias):
    head, input = trained(kind, 5, 40, bias=bias, device=device), torch.randn(2, 3, 5, device=device)
    best = (head.query_vectors(input) @ head.index_vectors().T).topk(5).indices
    assert torch.equal(best, head.topk(input, 5)[1])
    assert_close(head.logits(input).log_softmax(-1), head(input))


@each_kind
@pytest.mark.parametrize("shape", [(4,), (2, 1, 4), (2, 3, 4)], ids=str)
def test_nll_with_exclude_is_the_softmax_over_the_rest(device, kind, shape):
    head, input = trained(kind, 5, 9, device=device).eval(), torch.randn(2, 3, 5, device=device)
    target, exclude = torch.randint(9, (2, 3), device=device), torch.randint(-1, 9, shape, device=device)
    is_out = (exclude[..., None] == torch.arange(9, device=device)).any(-2) & (F.one_hot(target, 9) == 0)
    logits = head.logits(input).masked_fill(is_out, -math.inf)
    expected = F.cross_entropy(logits.transpose(1, 2), target, reduction="none")
    actual = head.nll(input, target.int(), exclude=exclude.int())
    assert_accurate(actual, expected)
    assert_accurate(head(input, target, exclude=exclude), expected.mean())
    assert_accurate(*(torch.autograd.grad(losses.sum(), head.weight)[0] for losses in (actual, expected)))


@each_kind
def test_training_never_touches_an_excluded_class(device, kind):
    head, input = HEADS[kind](5, 9, device=device), torch.randn(2, 3, 5, device=device)
    target, exclude = torch.randint(3, (2, 3), device=device), torch.arange(7, device=device).expand(2, 1, 7)
    for _ in range(20):
        head(input, target, exclude=exclude).backward()
    assert (
        not head.weight.grad[3:7].any()
        and head.weight.grad[target].any(-1).all()
        and head.weight.grad[7:].any()
    )


@pytest.mark.parametrize("make", [SampledSoftmax, FullSoftmax])
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_a_temperature_can_be_learnt(device, make, normalize, training):
    temperature = nn.Parameter(torch.tensor(0.5, dtype=torch.float64, device=device))
    head = make(4, 30, temperature=temperature, normalize=normalize, dtype=torch.float64, device=device)
    input, target = (
        torch.randn(3, 4, dtype=torch.float64, device=device),
        torch.tensor([1, -100, 7], device=device),
    )
    input[1] = torch.nan

    def loss(temperature):
        torch.manual_seed(1)
        return torch.func.functional_call(head.train(training), {"temperature": temperature}, (input, target))

    assert head.temperature is temperature and "temperature" in head.state_dict()
    assert torch.autograd.gradcheck(loss, temperature)
    temperature.detach().fill_(3)
    head.reset_parameters()
    assert temperature == 0.5


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_full_softmax_is_linear_and_cross_entropy(device, reduction):
    linear, input = nn.Linear(5, 300, device=device), torch.randn(2, 4, 5, device=device)
    head = FullSoftmax(
        5, 300, label_smoothing=0.1, z_loss=0.01, softcap=2.0, reduction=reduction, device=device
    )
    head.load_state_dict(linear.state_dict())
    target = torch.randint(300, (2, 4), device=device)
    logits = (2 * torch.tanh(linear(input) / 2)).transpose(1, 2)
    z_loss = 0.01 * logits.logsumexp(1).square()
    z_loss = z_loss if reduction == "none" else getattr(z_loss, reduction)()
    expected = F.cross_entropy(logits, target, label_smoothing=0.1, reduction=reduction) + z_loss
    assert_accurate(head(input, target), expected)
    assert_accurate(head.eval()(input, target), F.cross_entropy(logits, target, reduction=reduction))


def test_sampled_sigmoid_is_evaluated_as_binary_cross_entropy(device):
    head = SampledSigmoid(5, 40, multi_target=True, device=device).eval()
    input = torch.randn(3, 5, device=device)
    target = torch.tensor([[3, 9], [-100, -100], [39, -100]], device=device)
    labels = (target[..., None] == torch.arange(40, device=device)).any(1).float()
    logits = F.linear(input, head.weight, head.bias)
    expected = F.binary_cross_entropy_with_logits(logits, labels, reduction="none").sum(1)
    assert_accurate(head.nll(input, target), expected)
    assert_accurate(head(input, target), expected.mean())
    assert_accurate(head(input), F.logsigmoid(logits))
    assert_close(head.topk(input, 3), tuple(F.logsigmoid(logits).topk(3)))
    ranks = (logits[:, None] >= logits.gather(1, target.clamp(min=0))[..., None]).sum(2) - 1
    assert torch.equal(head.rank(input, target), ranks.masked_fill(target < 0, -1))
    assert not hasattr(head, "sample")


@each_class
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_from_linear_and_back_keep_parameters_distribution_and_mode(device, make, bias, training):
    linear, input = nn.Linear(4, 9, bias, device).train(training), torch.randn(2, 4, device=device)
    head, target = make.from_linear(linear, ignore_index=0), torch.arange(2, device=device)
    for layer in (head, head.to_linear()):
        assert layer.weight is linear.weight and layer.bias is linear.bias and layer.training == training
    assert_close(head(input), linear(input).log_softmax(1))
    is_exact = torch.allclose(head(input, target), F.cross_entropy(linear(input), target, ignore_index=0))
    assert is_exact == (make is FullSoftmax or not training)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_to_linear_folds_in_what_changes_the_logits(dtype):
    sampler, input = UnigramSampler([1, 0, 5, 2]), torch.randn(3, 4).to(dtype)
    for head in (NegativeSampling(4, 4, sampler=sampler, bias=False), SampledSoftmax(4, 4, temperature=0.5)):
        expected = head.to(dtype)(input).exp()
        assert_close(head.to_linear()(input).softmax(1), expected.to(dtype), atol=2e-3, rtol=0)
    with pytest.raises(ValueError, match="normalize"):
        SampledSoftmax(4, 4, temperature=0.5, normalize=True).to_linear()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (SampledSoftmax, dict(temperature=0.5)),
        (FullSoftmax, dict(softcap=5.0)),
        (NegativeSampling, dict(sampler=LogUniformSampler(9))),
        (NCE, dict(sampler=UniformSampler(9, exclude=[3]))),
    ],
)
def test_from_linear_refuses_what_would_change_the_distribution(make, options):
    with pytest.raises(ValueError, match="distribution"):
        make.from_linear(nn.Linear(3, 9), **options)


@pytest.mark.parametrize("make", SAMPLED)
def test_resize_keeps_old_rows_and_ties(device, make):
    head, embedding = (
        make(4, 3, sampler=UnigramSampler([1, 0, 2]), device=device),
        nn.Embedding(3, 4).to(device),
    )
    head.weight = embedding.weight
    head.bias.detach().normal_()
    input, weight = torch.randn(2, 4, device=device), head.weight.detach().clone()
    before = head(input)[:, [0, 2]]
    head(input, torch.tensor([0, 2], device=device)).backward()
    with pytest.raises(ValueError, match="sampler must be given"):
        head.resize(5)
    head.resize(5, UnigramSampler([1, 2, 3, 4, 5]))
    assert head.weight is embedding.weight and torch.equal(head.weight[:3], weight)
    assert_close(head(input)[:, [0, 2]].log_softmax(1), before)
    fresh = head(torch.zeros(4, device=device))[[1, 3, 4]].softmax(0)
    assert_close(fresh.cpu(), torch.tensor([2, 4, 5]) / 11)
    head(input, torch.tensor([1, 4], device=device)).backward()
    assert head.weight.grad.shape == (5, 4)


@pytest.mark.parametrize("make", SAMPLED)
def test_another_sampler_leaves_the_distribution_alone(make):
    head, input = make(4, 50, sampler=LogUniformSampler(50)), torch.randn(3, 4)
    before = head(input)
    assert_close(head.resize(50, UnigramSampler(torch.arange(1, 51)))(input), before)


@each_class
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("drift", [0, -20], ids=["as started", "all logits far below zero"])
def test_new_classes_are_like_the_others(make, bias, drift):
    linear, input = nn.Linear(8, 1000, bias), torch.rand(200, 8)
    linear.weight.detach().add_(drift)
    chances = make.from_linear(linear).resize(1005)(input).exp()
    assert 0.5 < chances[:, 1000:].mean() / chances[:, :1000].mean() < 2


@each_class
@pytest.mark.parametrize(("rows", "classes"), [(1024, 1024), (1024, 1000), (990, 990), (990, 1000)])
def test_a_tie_of_another_size_is_refused_until_resized(make, rows, classes):
    head, embedding, input = make(4, 1000), nn.Embedding(rows, 4), torch.randn(2, 4)
    head.weight, kept = embedding.weight, embedding.weight.detach()[:classes].clone()
    for call in (
        lambda x: head(x, torch.arange(2)),
        head.predict,
        head.log_prob,
        lambda _: head.index_vectors(),
    ):
        with pytest.raises(ValueError, match=rf"1000 classes.*{rows} rows.*resize"):
            call(input)
    head.resize(classes)
    assert head.weight is embedding.weight and torch.equal(head.weight[: len(kept)], kept)
    assert head(input).shape == (2, classes) and head(input, torch.arange(2)).isfinite()


@pytest.mark.parametrize("classes", [100_000, 3])
def test_optimizers_carry_on_or_raise_after_a_resize(classes):
    head, input, target = SampledSoftmax(4, 9), torch.randn(2, 4), torch.arange(2)
    ours = optim.AdamW(head.parameters())
    theirs = [
        torch.optim.AdamW(head.parameters(), fused=True),
        torch.optim.SGD(head.parameters(), momentum=0.9),
    ]
    head(input, target).backward()
    for optimizer in (ours, *theirs):
        optimizer.step()
    head.resize(classes)(input, target).backward()
    for optimizer in theirs:
        with pytest.raises(RuntimeError, match=f"resized from 9 to {classes} rows"):
            optimizer.step()
    before = head.weight.detach().clone()
    ours.step()
    torch.optim.AdamW(head.parameters(), fused=True).step()
    assert not torch.equal(head.weight, before)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("sparse", dict(sparse=True)),
        ("label_smoothing", dict(label_smoothing=1.5)),
        ("softcap", dict(softcap=0)),
    ],
)
def test_bad_options(message, options):
    with pytest.raises(ValueError, match=message):
        FullSoftmax(3, 9, **options)
    with pytest.raises(ValueError, match="calibration"):
        SampledSigmoid(3, 9, calibration=1.5)
