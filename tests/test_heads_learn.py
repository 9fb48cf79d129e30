"""With default options a head learns the true distribution, where V is far above K and half the classes never occur."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torch_ops import (
    NCE,
    FullSoftmax,
    HierarchicalSigmoid,
    InBatchSampler,
    LogUniformSampler,
    NegativeSampling,
    SampledSoftmax,
    Tree,
    UniformSampler,
    UnigramSampler,
    optim,
)

CLASSES, NEGATIVES, BATCH = 500, 32, 256
# Two contexts, so that neither matches the frequencies that a sampler starts the head from. Odd classes never occur.
ZIPF = F.normalize(torch.arange(1.0, CLASSES // 2 + 1) ** -1.5, 1, 0)
TRUTH = torch.zeros(2, CLASSES)
TRUTH[:, ::2] = torch.stack([ZIPF, ZIPF.roll(3)])
COUNTS = TRUTH.sum(0)
CONTEXTS = torch.eye(2)
SAMPLERS = {
    "uniform": UniformSampler(CLASSES),
    "log-uniform": LogUniformSampler(CLASSES),
    "unigram": UnigramSampler(COUNTS, 0.75),
    "in-batch": InBatchSampler(COUNTS),
    "mixed": InBatchSampler(COUNTS, UniformSampler(CLASSES)),
}
SAMPLED = [
    pytest.param(make, sampler, id=f"{make.__name__}-{sampler}")
    for make, sampler in itertools.product([NCE, SampledSoftmax, NegativeSampling], SAMPLERS)
    if (make, sampler) != (NegativeSampling, "mixed")
]


@pytest.fixture(autouse=True)
def one_thread():
    """These steps are too small to share."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def fit(head, steps=600, targets=None, weight_decay=0.0, truth=TRUTH, exclude=None):
    input = CONTEXTS.repeat(BATCH // 2, 1)
    draws = torch.multinomial(truth, steps * BATCH // 2 * (targets or 1), replacement=True)
    batches = draws.view(2, steps, BATCH // 2, -1).permute(1, 2, 0, 3).flatten(1, 2)
    optimizer = optim.AdamW(head.parameters(), betas=(0.5, 0.99), weight_decay=weight_decay)
    for step, target in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 0.4 * (1 - step / steps) ** 2
        optimizer.zero_grad()
        head(input, target if targets else target[:, 0], exclude=exclude).backward()
        optimizer.step()
    return head


def divergence(head, truth=TRUTH):
    return F.kl_div(head(CONTEXTS), truth, reduction="none").sum(1).max().item()


@pytest.mark.parametrize(("make", "sampler"), SAMPLED)
@pytest.mark.parametrize("bias", [True, False], ids=["bias", "no bias"])
@pytest.mark.parametrize("targets", [None, 2], ids=["one target", "two"])
def test_a_sampled_head_learns_the_truth_under_weight_decay(make, sampler, bias, targets):
    options = dict(num_negatives=NEGATIVES, shared=False, multi_target=bool(targets), bias=bias)
    head = make(2, CLASSES, sampler=SAMPLERS[sampler], **options)
    steps = 2500 if make is NegativeSampling and not bias else 600  # Its logits start log K too high.
    assert divergence(fit(head, steps, targets, weight_decay=0.01)) < 0.01


@pytest.mark.parametrize(("make", "sampler"), SAMPLED)
def test_and_without_decay(make, sampler):
    head = make(2, CLASSES, sampler=SAMPLERS[sampler], num_negatives=NEGATIVES, shared=False)
    assert divergence(fit(head)) < 0.01


@pytest.mark.parametrize("make", [NCE, SampledSoftmax, NegativeSampling])
def test_a_few_negatives_per_example_learn_it(make):
    head = make(2, CLASSES, sampler=SAMPLERS["unigram"], num_negatives=5, shared=False, sparse=True)
    assert divergence(fit(head)) < 0.01


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("weight_decay", [0, 0.01])
def test_the_exact_heads_learn_it(bias, weight_decay):
    tree = Tree.huffman(COUNTS)
    for head in (HierarchicalSigmoid(2, CLASSES, tree=tree, bias=bias), FullSoftmax(2, CLASSES, bias=bias)):
        assert divergence(fit(head, weight_decay=weight_decay)) < 0.01


def test_it_is_learnt_on_each_back_end(cpu):
    head = SampledSoftmax(2, CLASSES, sampler=SAMPLERS["unigram"], multi_target=True, bias=False)
    assert divergence(fit(head, targets=2)) < 0.01


def test_two_targets_do_not_flatten_the_distribution():
    truth = F.pad(torch.tensor([0.6, 0.2, 0.1, 0.05, 0.05]), (0, 9995)).expand(2, -1)
    head = fit(SampledSoftmax(2, 10_000, multi_target=True), steps=3000, targets=2, truth=truth)
    assert divergence(head, truth) < 0.01


@pytest.mark.parametrize("make", [NCE, SampledSoftmax, FullSoftmax])
def test_with_exclude_it_learns_the_softmax_over_the_rest(make):
    """Both contexts have one taste, and each has already had one of the two best classes."""
    history = torch.tensor([[0], [2]])
    seen = F.normalize(TRUTH[:1].expand(2, -1).scatter(1, history, 0), 1)
    options = {} if make is FullSoftmax else dict(sampler=SAMPLERS["unigram"])
    head = make(2, CLASSES, **options)
    head.weight.requires_grad_(False).zero_()
    fit(head, truth=seen, exclude=history.repeat(BATCH // 2, 1))
    if make is NCE:  # Its logits are absolute, so that only a context of its own lets each sum to one.
        fit(head.requires_grad_(), truth=seen, exclude=history.repeat(BATCH // 2, 1))
        assert (
            F.kl_div(head.logits(CONTEXTS).scatter(1, history, -1e4).log_softmax(1), seen, reduction="sum")
            < 0.02
        )
    else:
        assert divergence(head, TRUTH[:1].expand(2, -1)) < 0.01


def test_a_retrieval_model_without_a_bias_recommends_only_what_it_has_seen():
    options = dict(sampler=SAMPLERS["in-batch"], bias=False, normalize=True, temperature=0.05)
    head = SampledSoftmax(2, CLASSES, **options)
    assert not (fit(head, steps=200).topk(CONTEXTS, 10)[1] % 2).any()


def test_unseen_classes_stay_out_when_decay_has_taken_their_bias():
    head = fit(NCE(2, CLASSES, sampler=SAMPLERS["unigram"]))
    with torch.no_grad():  # Where a few hundred thousand steps of AdamW leave rows that have no gradient.
        head.bias[1::2], head.weight[1::2] = 0, 0
    assert divergence(head) < 0.01


@pytest.mark.parametrize("make", [NCE, SampledSoftmax, NegativeSampling, FullSoftmax])
def test_a_tied_padding_row_is_neither_trained_nor_ranked(device, make):
    embedding, head = (
        nn.Embedding(9, 4, padding_idx=0, device=device),
        make(4, 9, ignore_index=0, device=device),
    )
    head.weight = embedding.weight
    ids, optimizer = torch.tensor([0, 3, 5, 0, 8], device=device), optim.AdamW(head.parameters(), lr=0.1)
    for training in (True, True, False):
        optimizer.zero_grad()
        head.train(training)(embedding(ids), ids.roll(1)).backward()
        optimizer.step()
    assert not embedding.weight[0].any()
    assert (head.topk(torch.randn(20, 4, device=device), 9)[1][:, -1] == 0).all()


@pytest.mark.parametrize("make", [NCE, SampledSoftmax, NegativeSampling])
@pytest.mark.parametrize("target", [[2], [-100, 2], [[2, 4]]], ids=str)
def test_an_example_alone_in_its_batch_has_no_loss(device, make, target):
    target = torch.tensor(target, device=device)
    head = make(3, CLASSES, sampler=SAMPLERS["in-batch"], multi_target=target.dim() == 2, device=device)
    input = torch.randn(len(target), 3, device=device, requires_grad=True)
    (loss := head(input, target)).backward()
    assert loss == 0 and not any(leaf.grad.any() for leaf in (input, *head.parameters()))
