"""The sampled losses and heads, their samplers, and exact evaluation."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import torch_ops
from torch_ops import Candidates, InBatchSampler, UnigramSampler

from . import plain_losses as plain
from .harness import (
    Call,
    Settings,
    TrainingStep,
    compare,
    eager_and_compiled,
    medians,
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
# Examples, features, classes, shared negatives, and the target ratio.
HALF_TARGETS = [
    (1024, 128, 100_000, 1024, 1.6),
    (4096, 256, 1_000_000, 1024, 1.35),
    (4096, 1024, 50_000, 4096, 1.15),
]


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
        plain.assert_steps_agree(function, baselines["eager"])  # type: ignore[arg-type]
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


def with_negatives(problem: plain.Problem, *shape: int) -> tuple[Candidates, torch.Tensor]:
    """Candidates of that shape, drawn by frequency to the power 0.75, and the log counts of all classes."""
    noise = F.normalize(plain.zipf(len(problem.weight)) ** 0.75, 1, 0)
    negatives = plain.draw(noise.cumsum(0), *shape)
    log_counts = (noise.log() + math.log(shape[-1])).to(problem.weight.dtype)
    return Candidates(negatives, log_counts[negatives], log_counts[problem.target]), log_counts


def bench_half(
    examples: int, features: int, classes: int, count: int, goal: float, is_autocast: bool
) -> None:
    name = f"{'autocast' if is_autocast else 'bfloat16'} {examples}x{features} K={count} shared"
    if not wanted(name):
        return
    problem = plain.Problem.make(
        examples, features, classes, classes, torch.float32 if is_autocast else torch.bfloat16
    )
    candidates, log_counts = with_negatives(problem, count)

    def step(loss: Call) -> TrainingStep:
        return TrainingStep(
            torch.autocast(Settings.device, torch.bfloat16, is_autocast)(loss), problem.leaves
        )

    def plain_step(function: Callable[..., torch.Tensor]) -> TrainingStep:
        return step(lambda: function("softmax", *problem, candidates.negatives, log_counts, True))

    ours = step(lambda: torch_ops.sampled_softmax_loss(*problem, candidates, sparse=True))
    plain.assert_steps_agree(ours, plain_step(plain.sampled), has_halves=True)
    flops = 6.0 * examples * features * count
    compare(name, ours, eager_and_compiled(plain.sampled, plain_step), goal, flops, torch.bfloat16)


def in_sequences(problem: plain.Problem, length: int) -> plain.Problem:
    input = problem.input.detach().unflatten(0, (-1, length)).requires_grad_()
    return problem._replace(input=input, target=problem.target.view(-1, length))


def report_slowdown(name: str, call: Call, reference: Call, limit: float) -> None:
    times = medians({"call": call, "reference": reference})
    report_at_most(name, times["call"] / times["reference"], limit)


def bench_sequences() -> None:
    def step(
        problem: plain.Problem, candidates: Candidates, exclude: torch.Tensor | None = None
    ) -> TrainingStep:
        loss = partial(torch_ops.sampled_softmax_loss, *problem, candidates, exclude=exclude, sparse=True)
        return TrainingStep(loss, problem.leaves)

    if wanted(name := "256 negatives a sequence, 128x50x64"):
        problem = in_sequences(plain.Problem.make(128 * 50, 64, 100_000, rows=100_000), 50)
        candidates, log_counts = with_negatives(problem, 128, 1, 256)

        def plain_step(function: Callable[..., torch.Tensor]) -> TrainingStep:
            return TrainingStep(partial(function, *problem, candidates.negatives, log_counts), problem.leaves)

        plain.assert_steps_agree(step(problem, candidates), plain_step(plain.softmax_per_sequence))
        compare(
            name, step(problem, candidates), eager_and_compiled(plain.softmax_per_sequence, plain_step), 2
        )
    for length in (64, 16):
        if wanted(name := f"exclude 200 a sequence of {length}, M K=1024"):
            problem = in_sequences(plain.Problem.make(*plain.SHAPES["M"], rows=100_000), length)
            candidates = with_negatives(problem, 1024)[0]
            seen = plain.draw(plain.zipf(100_000).cumsum(0), len(problem.input), 1, 200)
            report_slowdown(name, step(problem, candidates, seen), step(problem, candidates), 1.2)


def bench_sigmoid(label: str) -> None:
    for count, shared in NEGATIVES:
        if wanted(name := f"sigmoid over NCE {label} K={count}{' shared' * shared}"):
            examples, features, classes = plain.SHAPES[label]
            problem = plain.Problem.make(examples, features, classes, rows=classes)
            candidates = with_negatives(problem, *((count,) if shared else (examples, count)))[0]
            sigmoid, nce = (
                TrainingStep(partial(loss, *problem, candidates, sparse=True), problem.leaves)
                for loss in (torch_ops.sampled_sigmoid_loss, torch_ops.nce_loss)
            )
            report_slowdown(name, sigmoid, nce, 1.1)


def bench_sigmoid_step() -> None:
    if not wanted(name := "SampledSigmoid and AdamW M"):
        return
    examples, features, classes = plain.SHAPES["M"]
    input, target, _, _ = plain.Problem.make(examples, features, classes, rows=0)
    factory: Any = dict(device=Settings.device, dtype=Settings.dtype)
    head = torch_ops.SampledSigmoid(features, classes, sparse=True, **factory)
    linear = torch.nn.Linear(features, classes, **factory)
    labels = torch.zeros(examples, classes, **factory).scatter_(1, target[:, None], 1)

    def dense_loss() -> torch.Tensor:
        return F.binary_cross_entropy_with_logits(linear(input), labels, reduction="sum") / examples

    def stepping(loss: Call, module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Call:
        step = TrainingStep(loss, [input, *module.parameters()])
        return lambda: (step(), optimizer.step())

    ours = stepping(partial(head, input, target), head, torch_ops.optim.AdamW(head.parameters()))
    optimizer = torch.optim.AdamW(linear.parameters(), fused=True)
    compare(name, ours, eager_and_compiled(dense_loss, lambda loss: stepping(loss, linear, optimizer)), 50)


def bench_in_batch(examples: int, goal: float | None) -> None:
    if not wanted(name := f"in-batch softmax N={examples}"):
        return
    problem, counts = plain.Problem.make(examples, 128, 100_000, rows=100_000), plain.zipf(100_000)

    def head_step(kind: Any, sampler: InBatchSampler) -> TrainingStep:
        head = kind(128, 100_000, sampler=sampler.to(Settings.device), sparse=True, device="meta")
        head.weight, head.bias = torch.nn.Parameter(problem.weight), torch.nn.Parameter(problem.bias[:, 0])
        return TrainingStep(partial(head, problem.input, problem.target), [problem.input, *head.parameters()])

    def plain_step(function: Callable[..., torch.Tensor]) -> TrainingStep:
        return TrainingStep(partial(function, *problem, counts.log().to(Settings.dtype)), problem.leaves)

    ours = head_step(torch_ops.SampledSoftmax, InBatchSampler(counts))
    plain.assert_steps_agree(ours, plain_step(plain.in_batch_softmax))
    compare(name, ours, eager_and_compiled(plain.in_batch_softmax, plain_step), goal)
    streaming = head_step(torch_ops.SampledSoftmax, InBatchSampler.streaming(100_000))
    report_slowdown("  with streaming counts", streaming, ours, 1.1)
    negative_sampling = head_step(torch_ops.NegativeSampling, InBatchSampler(counts))
    report_slowdown("  NegativeSampling over that", negative_sampling, ours, 1.5)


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

        def full_rank() -> torch.Tensor:
            logits = F.linear(input, head.weight, head.bias)
            return (logits >= logits.gather(1, target[:, None])).sum(1) - 1

        rank = partial(head.rank, input, target)
        if wanted(f"rank {label}"):
            assert (rank() - full_rank()).abs().max() <= 2 or Settings.dtype.itemsize == 2
            compare(
                f"rank {label}",
                rank,
                eager_and_compiled(full_rank, lambda call: call),
                3 if label == "M" else 1,
            )
            report_slowdown("  over predict", rank, partial(head.predict, input), 1.05)
    leaves = [input, *head.parameters()]
    ours = TrainingStep(lambda: head.nll(input, target).mean(), leaves)
    compare(f"nll and backward {label}", ours, {"full": TrainingStep(lambda: full_nll().mean(), leaves)}, 1)


def main() -> None:
    for label, shape in plain.all_shapes().items():
        bench_losses(label, shape, list(KINDS) if label in plain.SHAPES else ["softmax"])
    for shape_and_goal in HALF_TARGETS:
        for is_autocast in (False, True):
            bench_half(*shape_and_goal, is_autocast)
    bench_sequences()
    for label in ("S", "M"):
        bench_sigmoid(label)
    bench_sigmoid_step()
    bench_in_batch(256, None)
    bench_in_batch(8192, 3)
    bench_sampler()
    for label, shape in [("M", plain.SHAPES["M"]), ("1x300x50000", (1, 300, 50_000))]:
        if any(wanted(f"{method} {label}") for method in ("nll", "topk", "rank", "nll and backward")):
            bench_exact(label, shape)
