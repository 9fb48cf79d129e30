import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.test_heads import HEADS, trained
from tests.tree_shapes import random_tree
from torch_ops import (
    NCE,
    HierarchicalSigmoid,
    InBatchSampler,
    LogUniformSampler,
    NegativeSampling,
    SampledSoftmax,
    UniformSampler,
    UnigramSampler,
    sampled_softmax_loss,
)

each_class = pytest.mark.parametrize("make", [NCE, SampledSoftmax, NegativeSampling])

# Two contexts, so that neither matches the frequencies that a sampler starts the head from.
ZIPF = F.normalize(torch.arange(1.0, 21) ** -1.5, 1, 0)
TRUTH = torch.stack([ZIPF, ZIPF.roll(7)])
SAMPLERS = {
    "uniform": UniformSampler(20),
    "log-uniform": LogUniformSampler(20),
    "unigram": UnigramSampler(TRUTH.sum(0), 0.75),
    "in-batch": InBatchSampler(TRUTH.sum(0)),
    "mixed": InBatchSampler(TRUTH.sum(0), UniformSampler(20)),
}


def fitted_divergence(head, steps=300):
    context = torch.arange(256) % 2
    targets = torch.multinomial(TRUTH, 128 * steps, replacement=True).T.reshape(steps, 256)
    optimizer = torch.optim.Adam(head.parameters(), fused=True)
    for step, target in enumerate(targets):
        optimizer.param_groups[0]["lr"] = 2.5 / steps**0.5 * (1 - step / steps) ** 2
        optimizer.zero_grad()
        head(torch.eye(2)[context], target).backward()
        optimizer.step()
    return (TRUTH * (TRUTH.log() - head(torch.eye(2)))).sum(1).max()


@each_class
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("num_negatives", [5, 64])
def test_learns_the_true_distribution(make, sampler, num_negatives):
    if make is NegativeSampling and sampler == "mixed":
        with pytest.raises(ValueError, match="extra"):
            make(2, 20, sampler=SAMPLERS[sampler])
    else:
        head = make(2, 20, sampler=SAMPLERS[sampler], num_negatives=num_negatives)
        assert fitted_divergence(head, steps=2500 if num_negatives == 5 else 400) < 0.01


def test_a_tree_and_heads_without_bias_learn_it_too(cpu):
    assert fitted_divergence(HierarchicalSigmoid(2, 20, tree=random_tree(20))) < 0.01
    assert fitted_divergence(NCE(2, 20, bias=False)) < 0.01


@each_class
def test_starts_at_the_samplers_distribution(device, make):
    sampler = UnigramSampler([5, 0, 1, 1e-9, 2])
    log_prob = make(3, 5, sampler=sampler, device=device)(torch.zeros(3, device=device)).cpu()
    drawn = torch.tensor([0, 2, 3, 4])
    assert_close(log_prob[drawn], sampler.log_prob(drawn))
    assert -50 < log_prob[1] < -15


def test_nce_without_bias_starts_normalised(device):
    head, input = NCE(3, 1000, bias=False, num_negatives=1, device=device), torch.zeros(1, 3, device=device)
    assert_close(head(input, torch.tensor([0], device=device)).item(), 2 * math.log(2), rtol=1e-6, atol=0)


@each_class
@pytest.mark.parametrize(
    "sampler", [UnigramSampler([1, 0, 1]), UniformSampler(3, exclude=[1]), InBatchSampler([1, 0, 1])]
)
def test_a_class_that_is_never_drawn_is_refused_in_training(cpu, make, sampler):
    input, target = torch.randn(2, 4), torch.tensor([0, 1])
    with pytest.raises(ValueError, match=r"class 1.*Add 1 to the counts"):
        make(4, 3, sampler=sampler)(input, target)
    assert make(4, 3, sampler=sampler).eval()(input, target).isfinite()
    assert make(4, 3, sampler=sampler, ignore_index=1)(input, target).isfinite()


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("normalize", [True, False])
def test_temperature_and_cosine_train_on_the_logits_that_they_evaluate(device, shared, normalize):
    options = dict(temperature=0.2, normalize=normalize, shared=shared, multi_target=True, device=device)
    head, input = SampledSoftmax(4, 30, num_negatives=5, **options), torch.randn(3, 4, device=device)
    target = torch.tensor([[1, 2], [-100, -100], [29, -100]], device=device)
    query, weight = (F.normalize(t) if normalize else t for t in (input, head.weight))
    torch.manual_seed(1)
    candidates = head.sampler.candidates(target, 5, shared=shared, multi_target=True)
    expected = sampled_softmax_loss(query / 0.2, target, weight, head.bias, candidates, multi_target=True)
    torch.manual_seed(1)
    actual = head(input, target)
    assert_close(
        (actual, torch.autograd.grad(actual, head.weight)),
        (expected, torch.autograd.grad(expected, head.weight)),
    )
    log_prob = F.linear(query / 0.2, weight, head.bias).log_softmax(1)
    assert_close(head(input), log_prob)
    assert_close(
        head.nll(input, target), -torch.stack([log_prob[0, 1:3].mean(), log_prob[1, 0] * 0, log_prob[2, 29]])
    )


@pytest.mark.parametrize("kind", [kind for kind in HEADS if kind != "tree"])
@pytest.mark.parametrize("bias", [True, False])
def test_index_vectors_rank_as_topk_does(device, kind, bias):
    head, input = trained(kind, 5, 40, bias=bias, device=device), torch.randn(2, 3, 5, device=device)
    assert torch.equal(
        (head.query_vectors(input) @ head.index_vectors().T).topk(5).indices, head.topk(input, 5)[1]
    )


@pytest.mark.parametrize("sparse_embedding", [True, False])
def test_tied_gradient_is_sparse_only_if_both_are(device, sparse_embedding):
    embedding, head = (
        nn.Embedding(50, 4, sparse=sparse_embedding).to(device),
        NCE(4, 50, sparse=True, device=device),
    )
    head.weight = embedding.weight
    ids = torch.arange(3, device=device)
    head(embedding(ids), ids + 1).backward()
    assert embedding.weight.grad.is_sparse == sparse_embedding


@each_class
def test_resize_keeps_old_rows_and_ties(device, make):
    head, embedding = (
        make(4, 3, sampler=UnigramSampler([1, 0, 2]), device=device),
        nn.Embedding(3, 4).to(device),
    )
    head.weight = embedding.weight
    head.bias.detach().normal_()
    input, weight, bias = (
        torch.randn(2, 4, device=device),
        head.weight.detach().clone(),
        head.bias.detach().clone(),
    )
    earlier_loss = head(input, torch.tensor([0, 2], device=device))
    earlier_loss.backward()
    with pytest.raises(ValueError, match="sampler must be given"):
        head.resize(5)
    sampler = UnigramSampler([1, 2, 3, 4, 5])
    head.resize(5, sampler)
    assert head.weight is embedding.weight and torch.equal(head.weight[:3], weight)
    assert torch.equal(head.bias[[0, 2]], bias[[0, 2]])
    assert torch.equal(head.bias[[1, 3, 4]], make(4, 5, sampler=sampler, device=device).bias[[1, 3, 4]])
    head(input, torch.tensor([1, 4], device=device)).backward()
    assert head.weight.grad.shape == (5, 4)


def test_resize_carries_exclusions_over():
    head = NCE(4, 70, sampler=LogUniformSampler(70, exclude=[0, 65])).resize(200)
    ids = torch.arange(200)
    assert torch.equal(head.sampler.log_prob(ids), LogUniformSampler(200, exclude=[0, 65]).log_prob(ids))
    assert head.resize(10)(torch.zeros(4)).shape == (10,)


@each_class
@pytest.mark.parametrize("bias", [True, False])
def test_from_linear_shares_parameters_and_distribution(device, make, bias):
    linear, input = nn.Linear(4, 9, bias, device), torch.randn(2, 4, device=device)
    head = make.from_linear(linear, num_negatives=3)
    assert head.weight is linear.weight and head.bias is linear.bias
    assert_close(head(input), linear(input).log_softmax(1))
    assert head(input, torch.arange(2, device=device)).isfinite()


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("temperature", lambda: SampledSoftmax(3, 9, normalize=True)),
        ("temperature", lambda: SampledSoftmax(3, 9, temperature=0)),
        ("num_negatives", lambda: NCE(3, 9, num_negatives=0)),
        ("sampler must have num_classes=9", lambda: NCE(3, 9, sampler=UniformSampler(8))),
        ("distribution", lambda: SampledSoftmax.from_linear(nn.Linear(3, 9), temperature=0.5)),
        ("distribution", lambda: NegativeSampling.from_linear(nn.Linear(3, 9), sampler=LogUniformSampler(9))),
        ("multi_target", lambda: NCE(3, 9, multi_target=True)(torch.zeros(2, 3), torch.arange(2))),
    ],
)
def test_bad_options(message, call):
    with pytest.raises(ValueError, match=message):
        call()
