"""For one step of each operator on CUDA: its launches and waits, and each kernel's size. It needs no GPU.

To add an operator, add a function of (N, D, V) to `STEPS`, and its counts to `tests/test_launches.py`.
"""

import os
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import torch_ops
from tests import instrumented
from torch_ops import optim
from torch_ops._build import recipes

from . import plain_losses as plain
from .gpu_work import compiled_kernels, work_of
from .harness import Call, Settings, wanted

SHAPES = {"M": (1024, 128, 100_000), "L": (4096, 256, 1_000_000)}


def ids(count: int, classes: int) -> Tensor:
    return plain.draw(plain.zipf(classes).cumsum(0), count)


def training_step(module: nn.Module, *inputs: Tensor, optimizer: Any = None) -> Call:
    """Forward and backward from a given gradient. With an optimizer, also clipping and its step."""
    module.to(Settings.dtype)
    inputs = tuple(each.to(Settings.dtype) if each.is_floating_point() else each for each in inputs)
    optimizer = optimizer and optimizer(module.parameters())

    def forward() -> Tensor:
        module.zero_grad()
        output = module(*(each.detach().requires_grad_(each.is_floating_point()) for each in inputs))
        return output if isinstance(output, Tensor) else output[0]

    grad = torch.ones_like(forward())

    def step() -> None:
        forward().backward(grad)
        if optimizer:
            optim.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()

    return step


def head_step(
    kind: Any, examples: int, features: int, classes: int, optimizer: Any = None, **options: Any
) -> Call:
    head = kind(features, classes, **options)
    return training_step(head, torch.randn(examples, features), ids(examples, classes), optimizer=optimizer)


def embedding_step(examples: int, features: int, classes: int) -> Call:
    table = nn.Embedding(classes, features, sparse=True)
    return training_step(table, ids(20 * examples, classes), optimizer=partial(optim.Adagrad, rowwise=True))


def bags_step(examples: int, features: int, classes: int) -> Call:
    bags = torch_ops.EmbeddingBags([classes // 4] * 4, features, sparse=True)
    lengths = torch.tensor([1, 1, 3, 15]).repeat(examples, 1)
    rowwise = partial(optim.Adagrad, rowwise=True)
    return training_step(bags, ids(20 * examples, classes // 4), lengths, optimizer=rowwise)


def exact_step(examples: int, features: int, classes: int) -> Call:
    """The emulator visits every logit, so this takes a hundredth of the classes."""
    return head_step(torch_ops.FullSoftmax, examples, features, classes // 100)


def bucket_step(examples: int, features: int, _: int) -> Call:
    buckets = torch_ops.BatchBucketize(torch.randn(13, 64).sort().values.tolist())
    return training_step(
        torch_ops.BucketEmbedding(buckets, features, interpolate=True), torch.randn(examples, 13)
    )


def gru_step(examples: int, features: int, _: int) -> Call:
    layer = torch_ops.GRU(features, features, reset_after=False)
    return training_step(layer, torch.randn(8, max(examples // 128, 1), features))


STEPS: dict[str, Callable[[int, int, int], Call]] = {
    "tree": partial(head_step, torch_ops.HierarchicalSigmoid, sparse=True),
    "NCE, 20 negatives each": partial(head_step, torch_ops.NCE, num_negatives=20, shared=False, sparse=True),
    "shared negatives": partial(head_step, torch_ops.SampledSoftmax, sparse=True),
    "shared negatives, clipping, AdamW": partial(
        head_step, torch_ops.SampledSoftmax, optimizer=optim.AdamW, sparse=True
    ),
    "dense tree, clipping, AdamW": partial(head_step, torch_ops.HierarchicalSigmoid, optimizer=optim.AdamW),
    "nn.Embedding, clipping, Adagrad": embedding_step,
    "EmbeddingBags, clipping, Adagrad": bags_step,
    "FullSoftmax on V / 100": exact_step,
    "BucketEmbedding": bucket_step,
    "GRU, 8 steps": gru_step,
}


def report() -> None:
    compiled = compiled_kernels(sorted(recipes.CSRC.glob("cuda/*.cu")))
    for name, make_step in STEPS.items():
        for label, shape in SHAPES.items():
            if not wanted(f"{name} {label}"):
                continue
            work = work_of(make_step(*shape))
            launches, calls, waits = len(work.launches), len(work.aten_calls), len(work.waits)
            print(f"{name} {label}: {launches} launches, {calls} ATen calls, {waits} waits")
            print(f"  ATen: {', '.join(work.aten_calls) or 'none'}")
            for (kernel, blocks), count in Counter(work.launches).items():
                line = f"  {count:2} x {kernel:56}"
                if kernel != "memset":
                    registers, spilled, width = compiled[kernel]
                    line += (
                        f"{blocks:7} blocks {registers:4} registers {spilled:4} B spilled {width:3} B loads"
                    )
                print(line.rstrip(), flush=True)


def main() -> None:
    dtype = str(Settings.dtype).removeprefix("torch.")
    instrumented.run_python("emulated", ["-m", __name__, dtype, Settings.only], check=True)


if __name__ == "__main__":
    Settings.dtype, Settings.only = getattr(torch, sys.argv[1]), sys.argv[2]
    del os.environ["LD_PRELOAD"]  # The sanitizer is loaded by now, and nvcc crashes under it.
    instrumented.install()
    torch.manual_seed(0)
    report()
