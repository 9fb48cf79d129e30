"""Every public call on inputs that nothing was tuned to, and the ten that fare worst."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import torch_ops
from torch_ops import Candidates, Tree

from . import plain_losses as plain
from .harness import Call, Settings, TrainingStep, compare, eager_and_compiled, ratios, wanted
from .public_calls import FAMILIES, Pair, Variant

VARIANTS = {
    "2-D": Variant(),
    "3-D": Variant(shape=(6, 37)),
    "N=1": Variant(shape=(1,)),
    **{name: Variant(dtype=getattr(torch, name)) for name in ("bfloat16", "float16", "float64")},
    "autocast": Variant(autocast=True),
    "compiled": Variant(compiled=True),
}

BASE = dict(examples=512, features=96, classes=40_000)
CORNERS: dict[str, dict[str, Any]] = {
    **{f"D={features}": dict(features=features) for features in (1, 7, 50, 300, 1024)},
    **{f"N={examples}": dict(examples=examples) for examples in (10_000, 100_000)},
    **{name: {name: True} for name in ("strided", "transposed", "dense", "one_class", "inference")},
}


def goal() -> float:
    return 1 if torch_ops.backend(Settings.device) != "aten" else 0.5


def make_problem(rows: int, examples: int, features: int, classes: int, **corner: Any) -> plain.Problem:
    input, target, weight, bias = (
        tensor.detach() for tensor in plain.Problem.make(examples, features, classes, rows)
    )
    input = input.T.contiguous().T if "strided" in corner else input
    weight = weight.T.contiguous().T if "transposed" in corner else weight
    target = torch.full_like(target, 7) if "one_class" in corner else target
    return plain.Problem(input.requires_grad_(), target, weight.requires_grad_(), bias.requires_grad_())


def bench_corner(label: str, corner: dict[str, Any]) -> None:
    sparse = "dense" not in corner

    def bench(name: str, rows: int, ours: Callable[..., Any], baseline: Callable[..., Any]) -> None:
        if not wanted(f"{name} {label}"):
            return
        problem = make_problem(rows, **corner)

        def step(loss: Callable[..., Any]) -> Callable[[], Any]:
            run = partial(loss, *problem, sparse=sparse)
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
        counts = log_counts.to(Settings.dtype)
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


class StepFromOutput(TrainingStep):
    """For a result of any shape. Its gradient is dense, as the next layer's would be."""

    grad: torch.Tensor | None = None

    def __call__(self) -> torch.Tensor:
        self.clear()
        output = self.loss()
        if self.grad is None:
            self.grad = torch.ones_like(output)
        output.backward(self.grad)
        return output


def bench_pair(pair: Pair, label: str, variant: Variant) -> None:
    def timed(function: Call) -> Call:
        def run() -> Any:
            with (
                torch.autocast(Settings.device, torch.bfloat16)
                if variant.autocast
                else contextlib.nullcontext()
            ):
                return function()

        return StepFromOutput(run, pair.leaves) if pair.leaves else torch.no_grad()(run)

    if pair.agree:
        with torch.no_grad():
            ours, theirs = pair.ours().double().flatten(), pair.plain().double().flatten()
        error = 0.05 if variant.dtype.itemsize == 2 else 1e-4
        torch.testing.assert_close(
            ours,
            theirs,
            rtol=0,
            atol=error * float(theirs.abs().max()),
            msg=lambda text: f"{pair.name}: {text}",
        )
    if variant.compiled:
        baselines = eager_and_compiled(lambda: pair.plain(), timed)
        compare(
            f"{pair.name} {label}",
            timed(torch.compile(lambda: pair.ours(), dynamic=False)),
            baselines,
            goal(),
        )
    else:
        compare(f"{pair.name} {label}", timed(pair.ours), {"plain": timed(pair.plain)}, goal())


def main() -> None:
    earlier = set(ratios)
    for label, variant in VARIANTS.items():
        for family in FAMILIES if Settings.compile or not variant.compiled else ():
            for pair in family(variant):
                if wanted(f"{pair.name} {label}"):
                    bench_pair(pair, label, variant)
    for label, corner in CORNERS.items():
        bench_corner(label, BASE | corner)
    bench_deep_tree()
    print("\nThe ten worst")
    for name in sorted(ratios.keys() - earlier, key=ratios.__getitem__)[:10]:
        print(f"{name:46} {ratios[name]:7.2f}x")
