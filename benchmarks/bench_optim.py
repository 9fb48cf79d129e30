"""Whole training steps against PyTorch's sparse optimizers, the updates alone, and independence of V."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ops
from torch_ops import optim

from . import plain_losses as plain
from .harness import Call, Settings, compare, eager_and_compiled, medians, report_at_most, wanted

NEGATIVES = 20
TARGETS = {"tree": {"S": 4, "M": 8, "L": 8}, "NCE": {"S": 3, "M": 5, "L": 5}}
# Ours, and PyTorch's for sparse gradients. No step may decay, since PyTorch's cannot.
OPTIMIZERS: dict[str, tuple[Any, Any]] = {
    "SGD": (optim.SGD, torch.optim.SGD),
    "Adagrad": (optim.Adagrad, torch.optim.Adagrad),
    "AdamW": (partial(optim.AdamW, weight_decay=0), torch.optim.SparseAdam),
}


def whole_step(loss: Callable[[], Tensor], optimizer: torch.optim.Optimizer, input: Tensor) -> Call:
    def step() -> Tensor:
        input.grad = None
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        return value

    return step


def copy_of(problem: plain.Problem) -> plain.Problem:
    return problem._replace(
        weight=problem.weight.detach().clone().requires_grad_(),
        bias=problem.bias.detach().clone().requires_grad_(),
    )


def bench_step(kind: str, label: str, shape: tuple[int, int, int]) -> None:
    optimizer = "Adagrad" if kind == "tree" else "AdamW"
    if not wanted(name := f"{kind} and {optimizer} {label}"):
        return
    examples, _, classes = shape
    problem = plain.Problem.make(*shape, rows=classes - (kind == "tree"))
    twin = copy_of(problem)
    make_ours, make_theirs = OPTIMIZERS[optimizer]
    theirs = make_theirs(twin.leaves[1:])
    ours_loss: Call = partial(torch_ops.hsigmoid_loss, *problem, sparse=True)
    function: Callable[..., Tensor] = plain.hsigmoid
    arguments: tuple[Any, ...] = (*twin, True)
    if kind == "NCE":
        noise = F.normalize(plain.zipf(classes) ** 0.75, 1, 0)
        negatives = plain.draw(noise.cumsum(0), examples, NEGATIVES)
        log_counts = (noise.log() + math.log(NEGATIVES)).to(Settings.dtype)
        candidates = torch_ops.Candidates(negatives, log_counts[negatives], log_counts[problem.target])
        ours_loss = partial(torch_ops.nce_loss, *problem, candidates, sparse=True)
        function, arguments = plain.sampled, ("nce", *twin, negatives, log_counts, True)
    ours = whole_step(ours_loss, make_ours(problem.leaves[1:]), problem.input)
    eager = whole_step(partial(function, *arguments), theirs, problem.input)
    for _ in range(2):  # The second loss shows the first update.
        plain.assert_agree(ours(), eager())
    baselines = eager_and_compiled(
        function, lambda f: whole_step(partial(f, *arguments), theirs, problem.input)
    )
    compare(name, ours, baselines, TARGETS[kind].get(label) if Settings.device == "cpu" else None)


def bench_update(optimizer: str, layout: str, label: str, shape: tuple[int, int, int]) -> None:
    """`step()` alone, on the gradient of a loss ("sorted"), of an embedding ("repeated") or of a dense layer."""
    if not wanted(name := f"{optimizer}.step {layout} {label}"):
        return
    examples, features, classes = shape
    ids = plain.draw(plain.zipf(classes).cumsum(0), examples * NEGATIVES)
    ids = ids.unique() if layout == "sorted" else ids
    # Far from zero, where it does not show that SparseAdam adds eps at another point.
    values = torch.rand(len(ids), features, device=Settings.device, dtype=Settings.dtype) + 0.5
    grad = torch.sparse_coo_tensor(ids[None], values, (classes, features), check_invariants=False)
    make_ours, make_theirs = OPTIMIZERS[optimizer]
    if layout == "dense":
        grad, make_theirs = values, partial(getattr(torch.optim, optimizer), weight_decay=0, fused=True)
    params = [values.new_zeros(grad.shape) for _ in range(2)]
    params[0].grad = params[1].grad = grad
    ours, theirs = make_ours(params[:1]).step, make_theirs(params[1:]).step
    ours(), theirs()
    difference, size = (params[0] - params[1]).float().norm(), params[1].float().norm()
    assert difference <= (1e-3 if Settings.dtype.itemsize > 2 else 0.2) * size
    compare(name, ours, {"PyTorch": theirs}, 3 if Settings.device == "cuda" and layout != "dense" else None)


def clipped_step(classes: int, examples: int = 1024, features: int = 64) -> Call:
    """Every step has new targets and negatives, so that a large table is as cold as in training."""
    sampler = torch_ops.LogUniformSampler(classes).to(Settings.device)
    factory: dict[str, Any] = dict(device=Settings.device, dtype=Settings.dtype)
    head = torch_ops.SampledSoftmax(features, classes, sampler=sampler, sparse=True, **factory)
    optimizer, input = optim.AdamW(head.parameters()), torch.randn(examples, features, **factory)

    def step() -> None:
        optimizer.zero_grad()
        head(input.detach().requires_grad_(), sampler.sample(examples)).backward()
        optim.clip_grad_norm_(head.parameters(), 0.1)
        optimizer.step()

    return step


def bench_independence() -> None:
    if wanted(name := "step at V = 10 million over V = 100,000"):
        times = medians({"small": clipped_step(10**5), "large": clipped_step(10**7)})
        report_at_most(name, times["large"] / times["small"], 1.5)
        print(f"  {times['large'] * 1e3:.3f} ms and {times['small'] * 1e3:.3f} ms")


def bench_clipping(source: str, label: str, shape: tuple[int, int, int]) -> None:
    """What clipping adds to a whole step, when it has to scale."""
    if not wanted(name := f"step with clipping over without, {source} {label}"):
        return
    examples, features, classes = shape
    factory: dict[str, Any] = dict(sparse=True, device=Settings.device, dtype=Settings.dtype)
    ids = plain.draw(plain.zipf(classes).cumsum(0), examples, NEGATIVES)
    input = torch.randn(examples, features, device=Settings.device, dtype=Settings.dtype, requires_grad=True)
    model: Any = torch.nn.Embedding(classes, features, **factory)
    arguments: tuple[Tensor, ...] = (ids,)
    if source == "NCE":
        sampler = torch_ops.LogUniformSampler(classes).to(Settings.device)
        model = torch_ops.NCE(
            features, classes, sampler=sampler, num_negatives=NEGATIVES, shared=False, **factory
        )
        arguments = (input, ids[:, 0])
    params, upstream = list(model.parameters()), torch.randn_like(model(*arguments))
    optimizer = optim.AdamW(params)

    def step(clips: bool) -> None:
        input.grad = None
        optimizer.zero_grad()
        model(*arguments).backward(upstream)
        if clips:
            optim.clip_grad_norm_(params, 1e-4)
        optimizer.step()

    times = medians({"with": partial(step, clips=True), "without": partial(step, clips=False)})
    report_at_most(name, times["with"] / times["without"], 1.2)


def main() -> None:
    with torch.sparse.check_sparse_tensor_invariants(False):  # PyTorch's optimizers warn otherwise.
        for kind in TARGETS:
            for label, shape in plain.all_shapes().items():
                bench_step(kind, label, shape)
        for optimizer in OPTIMIZERS:
            for layout in ("sorted", "repeated", "dense"):
                for label, shape in plain.all_shapes().items():
                    bench_update(optimizer, layout, label, shape)
    for source in ("NCE", "nn.Embedding"):
        for label, shape in plain.all_shapes().items():
            bench_clipping(source, label, shape)
    bench_independence()
