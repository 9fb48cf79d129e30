import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_ops
from tests.contract import WithoutFloat64, assert_identical, assert_survives_bad_arguments
from torch_ops import InBatchSampler, LogUniformSampler, UniformSampler, UnigramSampler
from torch_ops._core.randomness import random_uniform
from torch_ops.sampling.tables import alias_table

ZIPF = 1 / torch.arange(1.0, 201)
LOG_UNIFORM = torch.log1p(ZIPF.double())
FEW_LEFT = [c for c in range(200) if c not in (0, 63, 64, 199)]


def without(weights, excluded):
    return weights.index_fill(0, torch.tensor(excluded), 0)


SAMPLERS = {
    "uniform": (lambda: UniformSampler(200), torch.ones(200)),
    "uniform, few left": (lambda: UniformSampler(200, exclude=FEW_LEFT), without(torch.ones(200), FEW_LEFT)),
    "log-uniform": (lambda: LogUniformSampler(200), LOG_UNIFORM),
    "log-uniform, excluded": (
        lambda: LogUniformSampler(200, exclude={0, 2, 70}),
        without(LOG_UNIFORM, [0, 2, 70]),
    ),
    "log-uniform, few left": (
        lambda: LogUniformSampler(200, exclude=FEW_LEFT),
        without(LOG_UNIFORM, FEW_LEFT),
    ),
    "unigram": (lambda: UnigramSampler(without(ZIPF, [5]), 0.75, exclude=[0]), without(ZIPF**0.75, [0, 5])),
    "unigram, power 0": (lambda: UnigramSampler(without(ZIPF, [5]), 0), without(torch.ones(200), [5])),
    "41 float32": (lambda: UnigramSampler(torch.full((41,), 1 / 41)), torch.ones(41)),
    "49 float64": (lambda: UnigramSampler([1 / 49] * 49), torch.ones(49)),
}


def assert_drawn_from(ids, weights):
    observed, weights = (
        ids.flatten().cpu().bincount(minlength=len(weights)).numpy(),
        weights.double().cpu().numpy(),
    )
    assert not observed[weights == 0].any()
    expected = weights / weights.sum() * ids.numel()
    chi_square = ((observed - expected)[weights > 0] ** 2 / expected[weights > 0]).sum()
    assert (
        torch.special.gammaincc(*torch.tensor([(weights > 0).sum() - 1, chi_square]) / 2) > 1e-4
    )  # the p-value


@pytest.mark.parametrize("name", SAMPLERS)
def test_draws_follow_log_prob(device, name):
    make, weights = SAMPLERS[name]
    sampler = make().to(device)
    log_prob = sampler.log_prob(torch.arange(len(weights), device=device)).cpu()
    assert_close(log_prob, (weights / weights.sum()).log().float())
    assert_drawn_from(sampler.sample((100, 600)), log_prob.exp())


@pytest.mark.kernels
@pytest.mark.parametrize("name", SAMPLERS)
def test_back_ends_make_the_same_draws(device, name):
    def draw():
        torch.manual_seed(0)
        return (
            SAMPLERS[name][0]()
            .to(device)
            .candidates(torch.tensor([1, -100, 0], device=device), 99, shared=False)
        )

    with torch_ops.use_backend("aten"):
        expected = draw()
    assert_close(draw(), expected)


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["log-uniform, few left", "unigram"])
def test_survives_bad_arguments_through_torch_ops(name):
    in_batch = InBatchSampler(ZIPF, SAMPLERS[name][0]())
    assert_survives_bad_arguments(lambda: in_batch.candidates(torch.arange(3), 4, shared=name == "unigram"))
    assert_survives_bad_arguments(lambda: SAMPLERS[name][0]().candidates(torch.arange(3), 4))


@pytest.mark.parametrize(
    "make",
    [
        lambda: UniformSampler(2**27 + 5, exclude=range(0, 9000, 2)),
        lambda: LogUniformSampler(2**27 + 5, exclude=[0, 3]),
        lambda: UnigramSampler(ZIPF**9),
    ],
)
def test_aten_makes_the_same_draws_without_float64(make):
    def draw():
        ids = sampler.sample(30_000, generator=torch.Generator().manual_seed(0))
        return ids, sampler.log_prob(ids)

    sampler = make()
    with torch_ops.use_backend("aten"), WithoutFloat64():
        actual = draw()
    assert_close(actual, draw())


def test_random_numbers_in_float32_are_those_in_float64_rounded_down():
    seed, positions = torch.tensor(7), torch.arange(1000)
    with WithoutFloat64():
        narrow = random_uniform(seed, positions, torch.float32)
    assert_identical(narrow.double(), (random_uniform(seed, positions) * 2**24).floor() / 2**24)


@pytest.mark.parametrize(
    "make", [lambda: UnigramSampler(ZIPF), lambda: InBatchSampler.streaming(9, UniformSampler(9))]
)
def test_int32_ids(device, make):
    def results(ids):
        torch.manual_seed(0)
        sampler = make().to(device)
        return sampler.candidates(ids, 3), sampler.log_q(ids)

    ids = torch.tensor([4, 0, 4], device=device)
    assert_identical(results(ids.int()), results(ids))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("extra", "shared"),
    [(None, True), (UniformSampler(200, exclude=[5]), True), (UniformSampler(200), False)],
)
@pytest.mark.parametrize("shape", [(0, 1), (1, 1), (3, 0), (2, 9, 3), (270, 1)])
def test_back_ends_make_the_same_in_batch_candidates(device, extra, shared, shape):
    sampler = InBatchSampler(without(ZIPF, [3, 5]), extra).to(device)
    target = torch.randint(-2, 9, shape, device=device)

    def draw():
        torch.manual_seed(0)
        return sampler.draw(target.where(target >= 0, -100), 4, shared, multi_target=True, shift=0.5)

    with torch_ops.use_backend("aten"):
        expected = draw()
    assert_close(draw(), expected)


def test_in_batch_negatives_are_never_repeated_for_each_example():
    candidates = InBatchSampler(ZIPF).candidates(torch.arange(50), 0, shared=False)
    assert candidates.negatives.shape == candidates.negative_log_count.shape == (50,)


def test_alias_table_holds_exactly_the_weights():
    random = np.random.default_rng(0)
    for size in [1, 2, 3, *random.integers(4, 300, 100)]:
        weights = random.integers(0, 4, size) ** random.choice([0.5, 1, 9]) + (np.arange(size) == 0)
        entries = alias_table(weights.astype(np.float64))[:, 0]
        own, alias = (entries >> 32) / 2**31, entries & 0xFFFFFFFF
        chances = (own + np.bincount(alias, 1 - own, size)) / size
        np.testing.assert_allclose(chances, weights / weights.sum(), rtol=0, atol=1e-9)
        assert not chances[weights == 0].any()


def test_more_classes_than_float32_can_count(cpu):
    counts = np.zeros(2**24 + 2, dtype=np.float32)
    counts[-1] = 1
    assert UnigramSampler(counts).sample(1000).unique().tolist() == [16_777_217]
    assert_drawn_from(UniformSampler(2**27).sample(20_000) % 16, torch.ones(16))


@pytest.mark.parametrize("shared", [True, False])
def test_candidates_carry_expected_counts(device, shared):
    sampler = LogUniformSampler(50).to(device)
    target = torch.tensor([[[3, -100]], [[0, 49]]], device=device)
    negatives, negative_log_count, target_log_count, mask = sampler.candidates(
        target, 7, shared=shared, multi_target=True
    )
    assert negatives.shape == ((7,) if shared else (2, 1, 7)) and mask is None
    assert_close(negative_log_count, sampler.log_prob(negatives) + math.log(7))
    assert_close(target_log_count[target >= 0], sampler.log_prob(target[target >= 0]) + math.log(7))


@pytest.mark.parametrize("extra", [None, UniformSampler(4)])
@pytest.mark.parametrize("shared", [True, False])
def test_in_batch_counts_match_what_an_example_sees(cpu, extra, shared):
    frequencies = torch.tensor([0.5, 0.3, 0.15, 0.05])
    sampler, seen, promised = InBatchSampler(frequencies, extra), torch.zeros(4), torch.zeros(4)
    for target in torch.multinomial(frequencies, 600 * 12, replacement=True).view(600, 12):
        target[3] = -100
        negatives, log_count, target_log_count, mask = sampler.candidates(target, 5, shared=shared)
        negatives, log_count = negatives.expand(12, -1), log_count.expand(12, -1)
        seen += negatives[0, mask[0]].bincount(minlength=4) / 600
        promised[negatives[0, mask[0]]] = log_count[0, mask[0]].exp()
    assert_close(promised, 10 * frequencies + (5 / 4 if extra else 0))
    assert_close(seen, promised, rtol=0, atol=0.2)
    assert_close(target_log_count[:3].exp(), promised[target[:3]])


def test_in_batch_masks_own_ignored_and_unseen_targets_but_not_copies(device):
    target = torch.tensor([1, 1, -100, 0], device=device)
    candidates = InBatchSampler([0, 1, 1]).to(device).candidates(target, 0)
    assert candidates.negatives[[0, 1, 3]].tolist() == [1, 1, 0]
    assert candidates.mask[[0, 1, 3]].int().tolist() == [[0, 1, 0, 0], [1, 0, 0, 0], [1, 1, 0, 0]]


def test_draws_follow_the_random_state(device):
    sampler = UniformSampler(10**6).to(device)
    assert not torch.equal(sampler.sample(5), sampler.sample(5))
    assert_identical(*(sampler.sample(5, generator=torch.Generator(device).manual_seed(1)) for _ in range(2)))
    scale = torch.ones(5, device=device, dtype=torch.float64, requires_grad=True)
    drawn = checkpoint(lambda scale: scale * sampler.sample(5), scale, use_reentrant=False)
    assert_identical(torch.autograd.grad(drawn.sum(), scale)[0], drawn.detach())


def test_state_restores_exclusions_of_the_same_kind_only():
    sampler = UniformSampler(70)
    sampler.load_state_dict(UniformSampler(70, exclude=range(69)).state_dict())
    assert sampler.sample(20).unique().tolist() == [69]
    with pytest.raises(RuntimeError, match="log_uniform_table"):
        sampler.load_state_dict(LogUniformSampler(70).state_dict())


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "left to draw", lambda: UniformSampler(3, exclude=[0, 1, 2])),
        (ValueError, "left to draw", lambda: LogUniformSampler(3, exclude=[0, 1, 2, 2])),
        (ValueError, "left to draw", lambda: UnigramSampler([1, 0, 2], 0.5, exclude=[0, 2])),
        (ValueError, "all zeros", lambda: UnigramSampler([0, 0])),
        (ValueError, "not negative", lambda: InBatchSampler([1, -1])),
        (ValueError, "finite", lambda: UnigramSampler([1, math.nan])),
        (ValueError, "power", lambda: UnigramSampler([1, 2], math.nan)),
        (ValueError, "num_classes", lambda: UniformSampler(0)),
        (TypeError, "num_classes", lambda: UniformSampler(2.0)),
        (IndexError, "exclude", lambda: UniformSampler(3, exclude=[3])),
        (ValueError, "extra", lambda: InBatchSampler([1, 2], UniformSampler(3))),
        (ValueError, "num_negatives", lambda: UniformSampler(3).candidates(torch.arange(2), 0)),
        (ValueError, "num_negatives", lambda: UniformSampler(3).candidates(torch.arange(2), 2**40)),
        (ValueError, "num_negatives", lambda: torch_ops.NCE(2, 3, num_negatives=2**40)),
        (ValueError, "num_neg_samples", lambda: torch_ops.paddle.NCE(3, 2, num_neg_samples=2**40)),
        (ValueError, "num_classes", lambda: UniformSampler(2**40)),
        (ValueError, "shape", lambda: UniformSampler(3).sample((2**20, 2**20))),
        (IndexError, "target", lambda: UniformSampler(3).candidates(torch.arange(4), 1)),
        (IndexError, "ids", lambda: UnigramSampler([1, 2]).log_prob(torch.tensor([-1]))),
        (ValueError, "shape", lambda: UniformSampler(3).sample((-1,))),
        (TypeError, "generator", lambda: UniformSampler(3).sample(1, generator=5)),
    ],
)
def test_bad_input(cpu, error, message, call):
    with pytest.raises(error, match=message):
        call()
