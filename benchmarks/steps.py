"""One training step or call of each operator, at any (N, D, V), for `bench_launches` and `bench_scaling`.

To add an operator, add a function to `STEPS`, and its counts to `tests/test_launches.py`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import torch_ops
from torch_ops import optim

from . import plain_losses as plain
from .harness import Call, Settings

MakeStep = Callable[[int, int, int], Call]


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


def in_batch_step(examples: int, features: int, classes: int) -> Call:
    sampler = torch_ops.InBatchSampler.streaming(classes, torch_ops.UniformSampler(classes))
    return head_step(torch_ops.SampledSoftmax, examples, features, classes, sampler=sampler, sparse=True)


def function_step(function: Callable[..., Any], examples: int, features: int, classes: int) -> Call:
    """`function(input, weight, ids)`, with 8 ids an example."""
    layer, chosen = nn.Linear(features, classes, bias=False), ids(8 * examples, classes).view(examples, 8)
    layer.forward = lambda input: function(input, layer.weight, chosen)  # type: ignore[method-assign]
    return training_step(layer, torch.randn(examples, features))


def method_call(kind: Any, method: str, examples: int, features: int, classes: int) -> Call:
    head, input = kind(features, classes, dtype=Settings.dtype), torch.randn(examples, features)
    if kind is torch_ops.HierarchicalSigmoid:
        input *= 10  # Clear decisions, as a trained tree's are.
    arguments = {"topk": (10,), "rank": (ids(examples, classes),)}.get(method, ())
    return torch.no_grad()(partial(getattr(head, method), input.to(Settings.dtype), *arguments))


def index_call(examples: int, features: int, classes: int) -> Call:
    index = torch_ops.TopKIndex(torch.randn(classes, features, dtype=Settings.dtype))
    return partial(index, torch.randn(examples, features, dtype=Settings.dtype), 10)


def bucketize_call(examples: int, *_: int) -> Call:
    return partial(torch_ops.BatchBucketize(torch.randn(13, 64).sort().values), torch.randn(examples, 13))


def bucket_step(examples: int, features: int, _: int) -> Call:
    buckets = torch_ops.BatchBucketize(torch.randn(13, 64).sort().values.tolist())
    return training_step(
        torch_ops.BucketEmbedding(buckets, features, interpolate=True), torch.randn(examples, 13)
    )


def gru_step(examples: int, features: int, _: int) -> Call:
    """N is the number of positions, in sequences of 8."""
    layer = torch_ops.GRU(features, features, reset_after=False)
    return training_step(layer, torch.randn(8, examples // 8, features))


def cell_step(examples: int, features: int, _: int) -> Call:
    cell = torch_ops.GRUCell(features, features)
    return training_step(cell, torch.randn(examples, features), torch.randn(examples, features))


def unit_step(examples: int, features: int, _: int) -> Call:
    unit = torch_ops.GRUUnit(features)
    return training_step(unit, torch.randn(examples, 3 * features), torch.randn(examples, features))


OVER_ALL_CLASSES: dict[str, MakeStep] = {
    "FullSoftmax": partial(head_step, torch_ops.FullSoftmax),
    "linear_log_probs": partial(function_step, torch_ops.linear_log_probs),
    **{
        f"{name} {method}": partial(method_call, kind, method)
        for name, kind in [("tree", torch_ops.HierarchicalSigmoid), ("softmax", torch_ops.FullSoftmax)]
        for method in ("log_prob", "topk", "rank", "sample")
    },
    "TopKIndex": index_call,
}
STEPS: dict[str, MakeStep] = {
    "tree": partial(head_step, torch_ops.HierarchicalSigmoid, sparse=True),
    "NCE, 20 negatives each": partial(head_step, torch_ops.NCE, num_negatives=20, shared=False, sparse=True),
    "shared negatives": partial(head_step, torch_ops.SampledSoftmax, sparse=True),
    "shared negatives, clipping, AdamW": partial(
        head_step, torch_ops.SampledSoftmax, optimizer=optim.AdamW, sparse=True
    ),
    "dense tree, clipping, AdamW": partial(head_step, torch_ops.HierarchicalSigmoid, optimizer=optim.AdamW),
    "nn.Embedding, clipping, Adagrad": embedding_step,
    "EmbeddingBags, clipping, Adagrad": bags_step,
    "in-batch negatives": in_batch_step,
    "SampledSigmoid": partial(head_step, torch_ops.SampledSigmoid, sparse=True),
    "sampled_logits": partial(
        function_step, lambda input, weight, ids: torch_ops.sampled_logits(input, ids, weight, sparse=True)
    ),
    **OVER_ALL_CLASSES,
    "BatchBucketize": bucketize_call,
    "BucketEmbedding": bucket_step,
    "GRU": gru_step,
    "GRUCell": cell_step,
    "GRUUnit": unit_step,
}
