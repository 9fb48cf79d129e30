"""The sampled losses and heads, their samplers, and exact evaluation."""

import math
import time
from functools import partial

import torch
import torch.nn.functional as F

import torch_ops
from torch_ops import Candidates, UnigramSampler

from . import plain_losses as plain
from .harness import (
    Call,
    Settings,
    TrainingStep,
    compare,
    eager_and_compiled,
    peak_bytes,
    report_at_most,
    wanted,
)

KINDS = {
    "nce": (torch_ops.nce_loss, torch_ops.NCE),
    "softmax": (torch_ops.sampled_softmax_loss, torch_ops.SampledSoftmax),
    "negative": (torch_ops.negative_sampling_loss, torch_ops.NegativeSampling),
}
NEGATIVES = [(20, False), (64, True), (1024, True)]


def target_ratio(label: str, shared: bool) -> float | None:
    if Settings.device == "cuda":
        return 1 if shared else 2
    return None if label not in plain.SHAPES else 2 if shared or label == "S" else 4


def bench_losses(label: str, shape: tuple[int, int, int], kinds: list[str]) -> None:
    examples, features, classes = shape
    cases = [
        (kind, count, shared, f"{label} K={count}{' shared' * shared}")
        for count, shared in NEGATIVES
        for kind in kinds
    ]
    cases = [case for case in cases if any(wanted(f"{ours.__name__} {case[3]}") for ours in KINDS[case[0]])]
    if not cases:
        return
    problem = plain.Problem.make(*shape, rows=classes)
    noise = F.normalize(plain.zipf(classes) ** 0.75, 1, 0)
    sampler, cumulative = UnigramSampler(noise).to(Settings.device), noise.cumsum(0)

    def bench_case(kind: str, count: int, shared: bool, name: str) -> None:
        (loss, make_head), size = KINDS[kind], (count,) if shared else (examples, count)
        negatives, log_counts = (
            plain.draw(cumulative, *size),
            (noise.log() + math.log(count)).to(Settings.dtype),
        )
        goal = target_ratio(label, shared), 6.0 * examples * features * count * shared
        candidates = Candidates(negatives, log_counts[negatives], log_counts[problem.target])
        function = TrainingStep(partial(loss, *problem, candidates, sparse=True), problem.leaves)
        baselines = eager_and_compiled(
            plain.sampled,
            lambda f: TrainingStep(partial(f, kind, *problem, negatives, log_counts, True), problem.leaves),
        )
        plain.assert_agree(function(), baselines["eager"]())
        compare(f"{loss.__name__} {name}", function, baselines, *goal)
        if label == "L" and not shared:
            report_at_most(
                "  peak memory over the gradients", peak_bytes(function) / problem.gradient_bytes(), 1.5
            )

        def drawing(step: Call) -> Call:
            function = step.loss.func  # type: ignore[attr-defined]
            return TrainingStep(
                lambda: function(kind, *problem, plain.draw(cumulative, *size), log_counts, True),
                problem.leaves,
            )

        head = make_head(
            features, classes, sampler=sampler, num_negatives=count, shared=shared, sparse=True, device="meta"
        )
        head.weight, head.bias = torch.nn.Parameter(problem.weight), torch.nn.Parameter(problem.bias[:, 0])
        module = TrainingStep(
            partial(head, problem.input, problem.target), [problem.input, *head.parameters()]
        )
        compare(
            f"{make_head.__name__} {name}",
            module,
            {way: drawing(step) for way, step in baselines.items()},
            *goal,
        )

    for case in cases:
        bench_case(*case)


def bench_sampler() -> None:
    noise = plain.zipf(100_000).float()
    baseline = partial(torch.multinomial, noise, 20_000, replacement=True)
    sample = partial(UnigramSampler(noise).to(Settings.device).sample, 20_000)
    compare("UnigramSampler.sample 20,000 of 100,000", sample, {"multinomial": baseline}, 5)
    if wanted("UnigramSampler of 10 million"):
        counts, start = plain.zipf(10**7).cpu()[torch.randperm(10**7)], time.perf_counter()
        UnigramSampler(counts)
        report_at_most("UnigramSampler of 10 million", time.perf_counter() - start, 1, "s")


def bench_exact(label: str, shape: tuple[int, int, int]) -> None:
    head = torch_ops.SampledSoftmax(shape[1], shape[2], device=Settings.device, dtype=Settings.dtype)
    input, target, _, _ = plain.Problem.make(*shape, rows=0)

    def full_nll() -> torch.Tensor:
        return F.cross_entropy(F.linear(input, head.weight, head.bias), target, reduction="none")

    with torch.no_grad():
        plain.assert_agree(head.nll(input, target), full_nll())
        compare(f"nll {label}", partial(head.nll, input, target), {"full": full_nll}, 1)
        full_topk = {"full": lambda: F.linear(input, head.weight, head.bias).topk(10)}
        compare(f"topk {label}", partial(head.topk, input, 10), full_topk, 1)
    leaves = [input, *head.parameters()]
    ours = TrainingStep(lambda: head.nll(input, target).mean(), leaves)
    compare(f"nll and backward {label}", ours, {"full": TrainingStep(lambda: full_nll().mean(), leaves)}, 1)


def main() -> None:
    for label, shape in plain.all_shapes().items():
        bench_losses(label, shape, list(KINDS) if label in plain.SHAPES else ["softmax"])
    bench_sampler()
    for label, shape in [("M", plain.SHAPES["M"]), ("1x300x50000", (1, 300, 50_000))]:
        if any(wanted(f"{method} {label}") for method in ("nll", "topk", "nll and backward")):
            bench_exact(label, shape)
