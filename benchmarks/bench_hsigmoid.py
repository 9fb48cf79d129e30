"""The hierarchical sigmoid: the loss, the module, building trees, and top-k."""

import heapq
import time
from functools import partial

import torch
import torch.nn.functional as F

from torch_ops import HierarchicalSigmoid, Tree, hsigmoid_loss

from . import plain_losses as plain
from .harness import Settings, TrainingStep, compare, eager_and_compiled, peak_bytes, report_at_most, wanted

TARGETS: dict[bool, dict[str, float]] = {True: {"S": 2, "M": 3, "L": 4}, False: {"S": 2, "M": 1.5, "L": 1.2}}
GPU_TARGETS: dict[str, float] = {"M": 2, "L": 2}


def bench_loss(label: str, shape: tuple[int, int, int], sparse: bool) -> None:
    name = f"{label} {'sparse' if sparse else 'dense'}"
    if not any(
        wanted(f"{interface} {name}") for interface in ("hsigmoid_loss", "HierarchicalSigmoid", "inference")
    ):
        return
    problem = plain.Problem.make(*shape, rows=shape[2] - 1)
    target = (TARGETS[sparse] if Settings.device == "cpu" else GPU_TARGETS).get(label)
    head = HierarchicalSigmoid(shape[1], shape[2], sparse=sparse, device="meta")
    head.weight, head.bias = torch.nn.Parameter(problem.weight), torch.nn.Parameter(problem.bias[:, 0])
    head.tree.to(Settings.device)
    function = TrainingStep(partial(hsigmoid_loss, *problem, sparse=sparse), problem.leaves)
    module = TrainingStep(partial(head, problem.input, problem.target), [problem.input, *head.parameters()])
    baselines = eager_and_compiled(
        plain.hsigmoid, lambda loss: TrainingStep(partial(loss, *problem, sparse), problem.leaves)
    )
    for ours in (function, module):
        plain.assert_steps_agree(
            ours, TrainingStep(partial(plain.hsigmoid, *problem, sparse), problem.leaves)
        )
    compare(f"hsigmoid_loss {name}", function, baselines, target)
    compare(f"HierarchicalSigmoid {name}", module, baselines, target)
    if sparse and label == "L":
        report_at_most(
            "  peak memory over the gradients", peak_bytes(function) / problem.gradient_bytes(), 1.5
        )
    if sparse and wanted(f"inference {name}"):
        with torch.no_grad():
            compare(
                f"inference {name}",
                module.loss,
                eager_and_compiled(plain.hsigmoid, lambda loss: partial(loss, *problem, False)),
            )


def heap_huffman(counts: list[float]) -> list[int]:
    heap, parents = [(count, leaf) for leaf, count in enumerate(counts)], [0] * (2 * len(counts) - 1)
    heapq.heapify(heap)
    for node in range(len(counts), len(parents)):
        first, second = heapq.heappop(heap), heap[0]
        heapq.heapreplace(heap, (first[0] + second[0], node))
        parents[first[1]] = parents[second[1]] = node
    return parents


def bench_trees() -> None:
    counts = (1e9 * plain.zipf(10**6).cpu()).ceil()[torch.randperm(10**6)]
    compare(
        "Tree.huffman 1,000,000",
        partial(Tree.huffman, counts),
        {"heapq": partial(heap_huffman, counts.tolist())},
        10,
    )
    if wanted("Tree.cluster"):
        vectors, start = torch.randn(100_000, 128), time.perf_counter()
        Tree.cluster(vectors, counts[:100_000])
        report_at_most("Tree.cluster 100,000 x 128", time.perf_counter() - start, 10, "s")


def bench_topk(classes: int, features: int = 128) -> None:
    """The trained model has learnt Zipf targets whose ranks depend on which of 64 contexts the input is near."""
    names = [
        f"topk V={classes} N={n} {state}" for state in ("untrained", "flat", "trained") for n in (1, 256)
    ]
    if not any(map(wanted, names)):
        return
    device, cumulative = Settings.device, plain.zipf(classes).cumsum(0)
    contexts = torch.randn(64, features, device=device)

    def batch(examples: int) -> tuple[torch.Tensor, torch.Tensor]:
        context = torch.randint(64, (examples,), device=device)
        input = 0.9 * contexts[context] + 0.45 * torch.randn(examples, features, device=device)
        return input, (plain.draw(cumulative, examples) + 37 * context) % classes

    tree = Tree.huffman(batch(200_000)[1].bincount(minlength=classes) + 1)
    head = HierarchicalSigmoid(
        features, classes, device=device
    )  # On the complete tree, least can be skipped.
    weight, bias = torch.randn(classes, features, device=device), torch.randn(classes, device=device)
    for state, scale, target in [("untrained", 1, 0.5), ("flat", 0, 0.5), ("trained", 1, 10)]:
        if state == "trained":
            head = HierarchicalSigmoid(features, classes, tree=tree, sparse=True, device=device)
            optimizer = torch.optim.SGD(head.parameters(), 0.5)
            for _ in range(500):
                optimizer.zero_grad()
                head(*batch(1024)).backward()
                optimizer.step()
        for examples in (1, 256):
            input = batch(examples)[0] * scale
            torch.testing.assert_close(head.topk(input[:4], 10)[0], head(input[:4]).topk(10).values)
            full = {"Linear": lambda input=input: F.linear(input, weight, bias).topk(10)}
            compare(f"topk V={classes} N={examples} {state}", partial(head.topk, input, 10), full, target)


def main() -> None:
    for sparse in (True, False):
        for label, shape in plain.all_shapes().items():
            bench_loss(label, shape, sparse)
    if Settings.device == "cpu":
        bench_trees()
    for classes in (50_000, 500_000):
        bench_topk(classes)
