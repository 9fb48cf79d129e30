"""The losses and heads on inputs that nothing was tuned to. No ratio should be under 1, or on ATen 1 / 1.2."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import torch_ops
from torch_ops import Candidates, Tree

from . import plain_losses as plain
from .harness import Settings, TrainingStep, compare, wanted

BASE = dict(examples=512, features=96, classes=40_000)
CORNERS: dict[str, dict[str, Any]] = {
    "base": {},
    **{f"D={features}": dict(features=features) for features in (1, 7, 50, 300, 1024)},
    **{f"N={examples}": dict(examples=examples) for examples in (1, 10_000, 100_000)},
    **{name: dict(dtype=getattr(torch, name)) for name in ("bfloat16", "float16", "float64")},
    **{
        name: {name: True}
        for name in ("autocast", "strided", "transposed", "dense", "one_class", "inference")
    },
    "compiled": dict(dense=True, compiled=True, classes=4000),
}


def goal() -> float:
    return 1 if torch_ops.backend(Settings.device) != "aten" else round(1 / 1.2, 2)


def make_problem(rows: int, examples: int, features: int, classes: int, **corner: Any) -> plain.Problem:
    input, target, weight, bias = (
        tensor.detach() for tensor in plain.Problem.make(examples, features, classes, rows)
    )
    input, weight, bias = (tensor.to(corner.get("dtype", Settings.dtype)) for tensor in (input, weight, bias))
    input = input.bfloat16() if "autocast" in corner else input
    input = input.T.contiguous().T if "strided" in corner else input
    weight = weight.T.contiguous().T if "transposed" in corner else weight
    target = torch.full_like(target, 7) if "one_class" in corner else target
    return plain.Problem(input.requires_grad_(), target, weight.requires_grad_(), bias.requires_grad_())


def bench_corner(label: str, corner: dict[str, Any]) -> None:
    sparse = "dense" not in corner

    def bench(name: str, rows: int, ours: Callable[..., Any], baseline: Callable[..., Any]) -> None:
        if not wanted(f"{name} {label}") or ("compiled" in corner and not Settings.compile):
            return
        problem = make_problem(rows, **corner)

        def step(loss: Callable[..., Any]) -> Callable[[], Any]:
            loss = torch.compile(loss) if "compiled" in corner else loss
            autocast = partial(torch.autocast, Settings.device, torch.bfloat16)

            def run() -> Any:
                with autocast() if "autocast" in corner else contextlib.nullcontext():
                    return loss(*problem, sparse=sparse)

            return torch.no_grad()(run) if "inference" in corner else TrainingStep(run, problem.leaves)

        torch.testing.assert_close(step(ours)().float(), step(baseline)().float(), rtol=0.03, atol=0)
        compare(f"{name} {label}", step(ours), {"plain": step(baseline)}, goal())

    classes = corner["classes"]
    bench("hsigmoid_loss", classes - 1, torch_ops.hsigmoid_loss, plain.hsigmoid)
    log_counts = torch.zeros(classes, device=Settings.device)
    for name, shape in [
        ("nce_loss K=10", (corner["examples"], 10)),
        ("sampled_softmax_loss K=200 shared", (200,)),
    ]:
        negatives, kind = (
            torch.randint(classes, shape, device=Settings.device),
            "nce" if "nce" in name else "softmax",
        )
        candidates = Candidates(negatives, log_counts[negatives], log_counts.new_zeros(corner["examples"]))
        ours = partial(getattr(torch_ops, name.split()[0]), candidates=candidates)
        counts = log_counts.to(corner.get("dtype", Settings.dtype))
        bench(name, classes, ours, partial(plain.sampled, kind, negatives=negatives, log_counts=counts))


def bench_deep_tree(classes: int = 2000) -> None:
    """A chain, against the usual padded table of paths."""
    if not wanted("hsigmoid_loss chain"):
        return
    steps, last = torch.arange(classes - 1), torch.arange(classes)[:, None]
    nodes, bits = (
        torch.where(steps <= last, steps, -1).to(Settings.device),
        (steps != last).to(Settings.device),
    )
    tree, problem = (
        Tree.from_paths(nodes, bits).to(Settings.device),
        make_problem(classes - 1, 256, 32, classes),
    )
    ours = TrainingStep(partial(torch_ops.hsigmoid_loss, *problem, tree=tree, sparse=True), problem.leaves)
    input, target, weight, bias = problem
    baseline = TrainingStep(
        lambda: plain.on_paths(input, nodes[target], bits[target], weight, bias, True), problem.leaves
    )
    plain.assert_agree(ours(), baseline())
    compare("hsigmoid_loss chain", ours, {"plain": baseline}, goal())


@torch.no_grad()
def bench_inference(examples: int, features: int = 96, classes: int = 40_000) -> None:
    """Each head's methods against the same made of `nn.Linear`."""
    factory: dict[str, Any] = dict(device=Settings.device, dtype=Settings.dtype)
    input, linear = torch.randn(examples, features, **factory), torch.nn.Linear(features, classes, **factory)
    baselines = {
        "log_prob": lambda: linear(input).log_softmax(1),
        "predict": lambda: linear(input).argmax(1),
        "sample": lambda: torch.multinomial(linear(input).softmax(1), 1),
    }
    for make in (torch_ops.HierarchicalSigmoid, torch_ops.SampledSoftmax, torch_ops.NegativeSampling):
        head = make(features, classes, **factory)
        for method, baseline in baselines.items():
            compare(
                f"{make.__name__}.{method} N={examples}",
                partial(getattr(head, method), input),
                {"Linear": baseline},
                goal(),
            )
    ids = torch.randint(classes, (examples, 30), device=Settings.device)
    for name, chosen, baseline in [
        ("", ids, lambda: plain.lookup_logits(input, ids, linear.weight, linear.bias[:, None], False)),
        (" shared", ids[0], lambda: F.linear(input, linear.weight[ids[0]], linear.bias[ids[0]])),
    ]:
        ours = partial(torch_ops.sampled_logits, input, chosen, linear.weight, linear.bias)
        compare(f"sampled_logits{name} N={examples}", ours, {"plain": baseline}, goal())


def main() -> None:
    for label, corner in CORNERS.items():
        bench_corner(label, BASE | corner)
    bench_deep_tree()
    for examples in (1, 128):
        bench_inference(examples)
