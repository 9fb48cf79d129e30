import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from torch_ops import (
    NCE,
    InBatchSampler,
    LogUniformSampler,
    NegativeSampling,
    SampledSoftmax,
    UniformSampler,
    UnigramSampler,
    sampled_softmax_loss,
)

each_class = pytest.mark.parametrize("make", [NCE, SampledSoftmax, NegativeSampling])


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


def test_resize_carries_exclusions_over():
    head = NCE(4, 70, sampler=LogUniformSampler(70, exclude=[0, 65])).resize(200)
    ids = torch.arange(200)
    assert torch.equal(head.sampler.log_prob(ids), LogUniformSampler(200, exclude=[0, 65]).log_prob(ids))
    assert head.resize(10)(torch.zeros(4)).shape == (10,)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("temperature", lambda: SampledSoftmax(3, 9, normalize=True)),
        ("temperature", lambda: SampledSoftmax(3, 9, temperature=0)),
        ("num_negatives", lambda: NCE(3, 9, num_negatives=0)),
        ("sampler must have num_classes=9", lambda: NCE(3, 9, sampler=UniformSampler(8))),
        ("extra", lambda: NegativeSampling(3, 2, sampler=InBatchSampler([1, 1], UniformSampler(2)))),
        ("multi_target", lambda: NCE(3, 9)(torch.zeros(2, 3), torch.zeros(2, 4, dtype=torch.int64))),
        ("exclude", lambda: NCE(3, 9)(torch.zeros(2, 3), torch.arange(2), exclude=torch.zeros(3, 1).long())),
        ("multi_target", lambda: NCE(3, 9, multi_target=True)(torch.zeros(2, 3), torch.arange(2))),
    ],
)
def test_bad_options(message, call):
    with pytest.raises(ValueError, match=message):
        call()
