"""`InBatchSampler.streaming`, which counts the targets as they come."""

import copy
import math

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

from tests.contract import (
    ElementCounts,
    ModuleContract,
    assert_identical,
    assert_survives_bad_arguments,
    fixed_entries,
)
from tests.ranks import on_ranks
from torch_ops import InBatchSampler, SampledSoftmax, UniformSampler, UnigramSampler, optim, use_backend
from torch_ops.distributed import data_parallel
from torch_ops.ops.count_classes import ONE


def frequencies(sampler, target):
    """What a step takes for its targets' frequencies."""
    counted = int((target != -100).sum())
    return sampler.candidates(target, 0).target_log_count.exp() / (counted - 1)


class TestHead(ModuleContract):
    repr_shows = "half_life=3"

    def build(self, **factory):
        sampler = InBatchSampler.streaming(11, UniformSampler(11), half_life=3)
        for _ in range(3):
            sampler.candidates(torch.randint(11, (9,)), 1)
        return SampledSoftmax(5, 11, sampler=sampler, num_negatives=4, **factory)

    def inputs(self, dtype):
        return torch.randn(6, 5).to(dtype), torch.randint(11, (6,))

    def answers(self, module, *args):
        """Takes the counts back to where they were, so that each call gives the same."""
        state = copy.deepcopy(module.state_dict())
        results = super().answers(module, *args)
        module.load_state_dict(state)
        return results

    def test_compile_and_export(self, device):
        torch.compiler.reset()
        head = self.build(device=device)
        twin = copy.deepcopy(head)
        compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
        for _ in range(2):
            assert_close(*(ModuleContract.answers(self, each, device) for each in (compiled, head)))
        assert_identical(fixed_entries(twin), fixed_entries(head))


@pytest.mark.kernels
@pytest.mark.parametrize("size", [7, 1500])
def test_counts_decay_by_half_each_half_life(device, size):
    sampler, counts = (
        InBatchSampler.streaming(30, half_life=2.5).to(device),
        torch.zeros(30, dtype=torch.float64),
    )
    for step in range(8):
        target = torch.randint(10 if step % 3 else 30, (size,))
        target[step % 7] = -100
        is_counted = target >= 0
        counts = counts * 0.5 ** (1 / 2.5) + target[is_counted].bincount(minlength=30)
        actual = frequencies(sampler, target.to(device)).cpu()
        assert_close(actual[is_counted], (counts / counts.sum())[target[is_counted]].float())
    smoothed = (counts + 1 / 30) / (counts.sum() + 1)
    assert_close(sampler.log_q(torch.arange(30, device=device)).cpu(), smoothed.log().float())


@pytest.mark.kernels
def test_survives_bad_arguments_through_torch_ops():
    assert_survives_bad_arguments(lambda: InBatchSampler.streaming(5).candidates(torch.arange(3), 0))


def test_counts_do_not_stall_where_float32_would(cpu):
    sampler = InBatchSampler.streaming(2, half_life=math.inf)
    sampler.candidates(torch.tensor([0]), 0)
    for tensor in (sampler.frequencies.counts, sampler.frequencies.total):
        tensor.mul_(2**30)
    before = int(sampler.frequencies.counts[0])
    sampler.candidates(torch.tensor([0]), 0)
    assert int(sampler.frequencies.counts[0]) == before + before // 2**30


def test_evaluation_and_a_refused_batch_change_nothing(cpu):
    sampler = InBatchSampler.streaming(5)
    sampler.candidates(torch.tensor([0, 1, 1]), 0)
    before = fixed_entries(sampler)
    with pytest.raises(IndexError, match=r"target must be in \[0, 5\), got 5"):
        sampler.candidates(torch.tensor([0, 5]), 0)
    assert sampler.eval().candidates(torch.tensor([0, 4]), 0).target_log_count.isfinite().all()
    assert_identical(fixed_entries(sampler), before)


def test_a_resumed_run_equals_one_that_never_stopped(device):
    batches = torch.randint(9, (6, 8), device=device)
    sampler, resumed = (InBatchSampler.streaming(9, half_life=2).to(device) for _ in range(2))
    for target in batches[:3]:
        sampler.candidates(target, 0)
    resumed.load_state_dict(sampler.state_dict())
    for target in batches[3:]:
        assert_identical(resumed.candidates(target, 0), sampler.candidates(target, 0))


def test_a_step_makes_nothing_of_the_size_of_the_table(cpu):
    head = SampledSoftmax(2, 50_000, sampler=InBatchSampler.streaming(50_000), sparse=True)
    with ElementCounts() as counts:
        head(torch.randn(8, 2), torch.arange(8)).backward()
    assert counts.largest <= 64


def test_resizing_keeps_the_counts():
    sampler = InBatchSampler.streaming(4, UniformSampler(4, exclude=[0, 1]), half_life=math.inf)
    sampler.candidates(torch.tensor([1, 1, 3, 2]), 1)
    larger, smaller = sampler.resized(6), sampler.resized(3)
    assert larger.never_drawn.tolist() == [True] + [False] * 5
    assert_close(larger.log_q(torch.tensor([1, 5])).exp(), torch.tensor([2 + 1 / 6, 1 / 6]) / 5)
    assert_close(smaller.log_q(torch.arange(3)).exp().sum(), torch.tensor(1.0))
    for fixed in (InBatchSampler([1, 2]), InBatchSampler.streaming(2, UnigramSampler([1, 2]))):
        with pytest.raises(ValueError, match="sampler must be given"):
            fixed.resized(3)


def test_a_class_is_never_drawn_until_it_occurs_and_once_it_has_stopped():
    sampler = InBatchSampler.streaming(4, half_life=5)
    assert sampler.never_drawn is None
    sampler.candidates(torch.tensor([0] * 9 + [1]), 0)
    assert sampler.never_drawn.tolist() == [False, False, True, True]
    for _ in range(100):
        sampler.candidates(torch.tensor([2, 2]), 0)
    assert sampler.never_drawn.tolist() == [True, False, False, True]  # Class 1 may simply be rare.


def test_an_averaged_copy_follows_the_counts():
    head = SampledSoftmax(2, 6, sampler=InBatchSampler.streaming(6))
    averaged, snapshot = (
        AveragedModel(head, multi_avg_fn=get_ema_multi_avg_fn(), use_buffers=True),
        copy.deepcopy(head),
    )
    for step in range(3):
        head(torch.randn(2, 2), torch.tensor([0, step]))
        averaged.update_parameters(head)
    assert averaged.module.sampler.never_drawn.tolist() == [False] * 3 + [True] * 3
    assert_identical(fixed_entries(averaged.module), fixed_entries(head))
    assert snapshot.sampler.frequencies.steps == 0


def divergence_after_training(head, truth, steps):
    """One input, so the head has one distribution to learn."""
    input, optimizer = (
        torch.ones(256, 1),
        optim.AdamW(head.parameters(), lr=0.08, betas=(0.9, 0.95), weight_decay=0),
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, steps)
    for target in torch.multinomial(truth, steps * 256, replacement=True).view(steps, 256):
        optimizer.zero_grad()
        head(input, target).backward()
        optimizer.step()
        schedule.step()
    return float((torch.xlogy(truth, truth) - truth * head.log_prob(input[0]).detach()).sum())


@pytest.mark.parametrize("has_extra", [False, True])
def test_a_head_learns_as_with_the_true_counts_and_follows_a_change(has_extra):
    truth = torch.zeros(400)
    truth[:200] = 1 / torch.arange(1.0, 201)
    truth /= truth.sum()
    extra = UniformSampler(400) if has_extra else None
    samplers = InBatchSampler(truth, extra), InBatchSampler.streaming(400, extra, half_life=40)
    known, streaming = (
        SampledSoftmax(1, 400, sampler=each, num_negatives=64, bias=False) for each in samplers
    )
    with use_backend("native"):
        assert divergence_after_training(streaming, truth, 500) < min(
            divergence_after_training(known, truth, 500) + 0.003, 0.01
        )
        assert divergence_after_training(streaming, truth.roll(100), 900) < 0.01


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "half_life must be positive", dict(half_life=0)),
        (ValueError, "half_life must be positive", dict(half_life=math.nan)),
        (TypeError, "half_life", dict(half_life="long")),
        (ValueError, "num_classes", dict(num_classes=2**40)),
        (ValueError, "extra", dict(extra=UniformSampler(4))),
    ],
)
def test_bad_options(error, message, options):
    with pytest.raises(error, match=message):
        InBatchSampler.streaming(**dict(num_classes=3) | options)


def count_together(mesh):
    """Each rank has classes of its own, and one runs out of batches early."""
    rank = mesh.get_rank()
    for sparse in (False, True):
        head = SampledSoftmax(2, 6, sampler=InBatchSampler.streaming(6, half_life=math.inf), sparse=sparse)
        wrapped = data_parallel(head)
        with wrapped.join():
            for _ in range(2 + rank):
                wrapped(
                    torch.randn(3 + rank, 2), torch.tensor([2 * rank, 2 * rank + 1, -100, 2][: 3 + rank])
                ).backward()
        assert (head.sampler.frequencies.counts // ONE).tolist() == [2, 2, 6, 3, 0, 0]
        assert head.sampler.never_drawn.tolist() == [False] * 4 + [True] * 2


def test_data_parallel_counts_the_targets_of_all_ranks():
    on_ranks(2, count_together)
