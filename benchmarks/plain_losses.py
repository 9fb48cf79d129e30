"""The losses as a skilled user writes them in plain PyTorch, and the problems that both sides are timed on."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .harness import Settings, TrainingStep

# Examples, features, classes.
SHAPES = {"S": (32, 64, 10_000), "M": (1024, 128, 100_000), "L": (4096, 256, 1_000_000)}
ODD_SHAPES = [(1, 300, 5000), (100, 50, 30_011), (777, 100, 123_457), (2000, 300, 50_000), (100_000, 7, 1000)]
GPU_SHAPE = (65_536, 256, 1_000_000)


def all_shapes() -> dict[str, tuple[int, int, int]]:
    odd = [GPU_SHAPE] if Settings.device == "cuda" else ODD_SHAPES
    return SHAPES | {"x".join(map(str, shape)): shape for shape in odd}


def zipf(classes: int) -> Tensor:
    return F.normalize(1 / torch.arange(1, classes + 1, dtype=torch.float64, device=Settings.device), 1, 0)


def draw(cumulative: Tensor, *shape: int) -> Tensor:
    points = torch.rand(shape, dtype=cumulative.dtype, device=cumulative.device)
    return torch.searchsorted(cumulative, points).clamp_(max=len(cumulative) - 1)


class Problem(NamedTuple):
    input: Tensor
    target: Tensor
    weight: Tensor
    bias: Tensor  # (rows, 1), since only then can an embedding lookup give it a sparse gradient

    @classmethod
    def make(
        cls, examples: int, features: int, classes: int, rows: int, dtype: torch.dtype | None = None
    ) -> "Problem":
        def leaf(*shape: int, bound: float) -> Tensor:
            return (
                torch.empty(shape, device=Settings.device, dtype=dtype or Settings.dtype)
                .uniform_(-bound, bound)
                .requires_grad_()
            )

        target = draw(zipf(classes).cumsum(0), examples)
        return cls(
            leaf(examples, features, bound=1.7),
            target,
            leaf(rows, features, bound=features**-0.5),
            leaf(rows, 1, bound=0.1),
        )

    @property
    def leaves(self) -> tuple[Tensor, ...]:
        return self.input, self.weight, self.bias

    def gradient_bytes(self) -> int:
        grads = [leaf.grad for leaf in self.leaves if leaf.grad is not None]
        return sum(
            grad._values().nbytes + grad._indices().nbytes if grad.is_sparse else grad.nbytes
            for grad in grads
        )


def assert_agree(ours: Tensor, plain: Tensor) -> None:
    torch.testing.assert_close(
        ours.double(), plain.double(), rtol=1e-4 if Settings.dtype.itemsize > 2 else 3e-2, atol=0
    )


def assert_steps_agree(ours: TrainingStep, plain: TrainingStep, has_halves: bool = False) -> None:
    """Compares the losses, and each gradient by the norm of its difference."""

    def results(step: TrainingStep) -> list[Tensor]:
        values = [step().detach()]
        for grad in (leaf.grad for leaf in step.leaves):
            assert grad is not None
            if grad.is_sparse:
                grad = grad.float().coalesce()
                values += [grad.indices()[0].double(), grad.values().flatten()]
            else:
                values.append(grad.float().flatten())
        return values

    tolerance = 5e-2 if has_halves or Settings.dtype.itemsize == 2 else 1e-4
    for actual, expected in zip(results(ours), results(plain), strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm(), "the contenders disagree"


def lookup_logits(input: Tensor, ids: Tensor, weight: Tensor, bias: Tensor, sparse: bool) -> Tensor:
    products = torch.bmm(F.embedding(ids, weight, sparse=sparse), input.unsqueeze(2))
    return (products + F.embedding(ids, bias, sparse=sparse)).squeeze(2)


def hsigmoid(input: Tensor, target: Tensor, weight: Tensor, bias: Tensor, sparse: bool) -> Tensor:
    """The mean loss on the complete tree."""
    codes = (target + (len(weight) + 1)).unsqueeze(1) >> torch.arange(
        len(weight).bit_length(), device=input.device
    )
    return on_paths(input, (codes >> 1) - 1, codes & 1, weight, bias, sparse)


def on_paths(
    input: Tensor, nodes: Tensor, bits: Tensor, weight: Tensor, bias: Tensor, sparse: bool
) -> Tensor:
    logits = lookup_logits(input, nodes.clamp(min=0), weight, bias, sparse)
    steps = F.binary_cross_entropy_with_logits(logits, bits.to(logits.dtype), reduction="none")
    return (steps * (nodes >= 0)).sum(1).mean()


def sampled(
    kind: str,
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor,
    negatives: Tensor,
    log_counts: Tensor,
    sparse: bool,
) -> Tensor:
    """The mean "nce", "softmax" or "negative" sampling loss. `log_counts` has an entry per class."""
    if negatives.dim() == 2:
        ids = torch.cat([target.unsqueeze(1), negatives], 1)
        logits = lookup_logits(input, ids, weight, bias, sparse)
        logits = logits if kind == "negative" else logits - log_counts[ids]
        true, noise = logits[:, 0], logits[:, 1:]
    else:  # Looking each table up once spares the sum of two sparse gradients.
        ids, sizes = torch.cat([target, negatives]), [len(target), len(negatives)]
        shifts = F.embedding(ids, bias, sparse=sparse).squeeze(1)
        target_shifts, noise_shifts = (shifts if kind == "negative" else shifts - log_counts[ids]).split(
            sizes
        )
        target_rows, noise_rows = F.embedding(ids, weight, sparse=sparse).split(sizes)
        true, noise = (
            (input * target_rows).sum(1) + target_shifts,
            torch.addmm(noise_shifts, input, noise_rows.t()),
        )
    if kind != "softmax":
        return (F.softplus(-true, threshold=50) + F.softplus(noise, threshold=50).sum(1)).mean()
    return F.cross_entropy(
        logits if negatives.dim() == 2 else torch.cat([true.unsqueeze(1), noise], 1), torch.zeros_like(target)
    )


def softmax_per_sequence(
    input: Tensor, target: Tensor, weight: Tensor, bias: Tensor, negatives: Tensor, log_counts: Tensor
) -> Tensor:
    """The mean sampled softmax of `input` (B, L, D) with `negatives` (B, 1, K), by `bmm`."""
    ids, sizes = torch.cat([target, negatives[:, 0]], 1), [target.shape[1], negatives.shape[2]]
    shifts = F.embedding(ids, bias, sparse=True).squeeze(2) - log_counts[ids]
    target_shifts, noise_shifts = shifts.split(sizes, 1)
    target_rows, noise_rows = F.embedding(ids, weight, sparse=True).split(sizes, 1)
    true = (input * target_rows).sum(2) + target_shifts
    logits = torch.cat([true.unsqueeze(2), torch.baddbmm(noise_shifts.unsqueeze(1), input, noise_rows.mT)], 2)
    return F.cross_entropy(logits.flatten(0, 1), torch.zeros_like(target).flatten())


def in_batch_softmax(
    input: Tensor, target: Tensor, weight: Tensor, bias: Tensor, log_counts: Tensor
) -> Tensor:
    """The mean softmax of each example over the batch's targets."""
    shifts = F.embedding(target, bias, sparse=True).squeeze(1) - log_counts[target]
    logits = torch.addmm(shifts, input, F.embedding(target, weight, sparse=True).t())
    return F.cross_entropy(logits, torch.arange(len(target), device=target.device))
