"""Draws from a tree's distribution, by a random walk down from the root."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.private import is_transformed
from .._core.randomness import random_uniform
from .._core.registration import Kernel
from ..trees.walks import damaged_tree
from .rows import aten_row_logits

# The logits at nodes (N, X), where -1 is no node. None once no walk has a node left to ask for.
LogitsAt = Callable[[Tensor], Tensor | None]


def random_descent(
    logits_at: LogitsAt, edge_vertices: Tensor, seed: Tensor, examples: int, draws: int
) -> Tensor:
    """(N, draws) classes, and -1 for a walk that meets a NaN."""
    nodes = len(edge_vertices) // 2
    positions = torch.arange(examples * draws, device=seed.device).view(examples, draws)
    vertex, is_spoiled = edge_vertices[-1].expand(positions.shape), positions < 0
    for step in range(nodes + 1):
        if _any((vertex < 0) | (vertex > 2 * nodes)):
            break
        is_inner = vertex < nodes
        if (logits := logits_at(torch.where(is_inner, vertex, -1))) is None:
            return torch.where(is_spoiled, -1, vertex - nodes).contiguous()
        uniform = random_uniform(seed, positions + step * positions.numel(), logits.dtype)
        edge = torch.where(is_inner, 2 * vertex + (uniform < logits.sigmoid()), 0)
        vertex, is_spoiled = torch.where(is_inner, edge_vertices[edge], vertex), is_spoiled | logits.isnan()
    raise damaged_tree()


def _any(mask: Tensor) -> bool:
    """Under `vmap`, whether it holds anywhere in any of the mapped examples."""
    return bool((torch.func.debug_unwrap(mask) if is_transformed() else mask).any())


def _aten_tree_sample(
    input: Tensor, weight: Tensor, bias: Tensor | None, edge_vertices: Tensor, seed: Tensor, draws: int
) -> Tensor:
    def logits_at(nodes: Tensor) -> Tensor | None:
        if not _any(nodes >= 0):
            return None
        return aten_row_logits(input, nodes, weight, bias, may_be_absent=True, sparse=False)

    return random_descent(logits_at, edge_vertices, seed, len(input), draws)


tree_sample = Kernel(
    "_tree_sample(Tensor input, Tensor weight, Tensor? bias, Tensor edge_vertices, Tensor seed, SymInt draws)"
    " -> Tensor",
    fake=lambda input, weight, bias, edge_vertices, seed, draws: seed.new_empty(input.shape[0], draws),
    aten=_aten_tree_sample,
    portable="the length of a walk depends on the data. Export log_prob, and draw from that",
)
