"""What streaming counts and the checks on fixed state add to a training step."""

import torch

from torch_ops import InBatchSampler, SampledSoftmax

from .harness import Settings, TrainingStep, medians, report_at_most, wanted

CLASSES = 100_000


def time_streaming(examples: int) -> None:
    if not wanted(name := f"streaming counts, N = {examples}"):
        return
    counts = 1 / torch.arange(1.0, CLASSES + 1)
    target = torch.multinomial(counts, examples, replacement=True).to(Settings.device)
    input = torch.randn(examples, 128, device=Settings.device, dtype=Settings.dtype, requires_grad=True)

    def step(sampler: InBatchSampler) -> TrainingStep:
        head = SampledSoftmax(128, CLASSES, sampler=sampler, sparse=True).to(input)
        return TrainingStep(lambda: head(input, target), [input, *head.parameters()])

    times = medians(
        {"streaming": step(InBatchSampler.streaming(CLASSES)), "known": step(InBatchSampler(counts))}
    )
    report_at_most(f"{name}, over known ones", times["streaming"] / times["known"], 1.1)


def time_state_check() -> None:
    if not wanted(name := "check of fixed state, share of a step at S"):
        return
    head = SampledSoftmax(64, 10_000, num_negatives=20, sparse=True, device=Settings.device)
    input = torch.randn(32, 64, device=Settings.device, requires_grad=True)
    target = torch.randint(10_000, (32,), device=Settings.device)
    step = TrainingStep(lambda: head(input, target), [input, *head.parameters()])
    times = medians({"step": step, "checks": lambda: [head.sampler.never_drawn for _ in range(100)]})
    report_at_most(name, times["checks"] / times["step"], 3, "%")


def main() -> None:
    time_state_check()
    for examples in (256, 8192):
        time_streaming(examples)
