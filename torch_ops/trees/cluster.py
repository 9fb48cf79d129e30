"""Builds a tree from the top, by halving each group of classes across the direction that separates it best.

The halves have equal counts, which keeps frequent classes shallow. All groups of a level are split at once.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._core.randomness import draw_seed
from ..ops.rows import row_logits, table_gradient

POWER_ITERATIONS = 4
REFINEMENTS = 3


class _Level:
    """Classes in order of group. Every group has two or more."""

    def __init__(self, points: Tensor, counts: Tensor, sizes: Tensor) -> None:
        self.sizes, self.starts = sizes, sizes.cumsum(0) - sizes
        self.group = torch.repeat_interleave(sizes)
        self.shares = counts / counts.new_zeros(len(sizes)).index_add_(0, self.group, counts)[self.group]
        self.points = points
        self.points -= self.weighted_sums(torch.ones_like(counts))[self.group]

    def weighted_sums(self, factors: Tensor) -> Tensor:
        """(groups, D): the sum of share * factor * point."""
        weights = (self.shares * factors).float()[:, None]
        return table_gradient(
            self.points,
            self.group[:, None],
            weights,
            len(self.sizes),
            torch.float32,
            bias_dim=0,
            sparse=False,
        )[0]

    def project(self, directions: Tensor) -> Tensor:
        directions = torch.nn.functional.normalize(directions, eps=1e-30)
        return row_logits(
            self.points, self.group[:, None], directions, None, may_be_absent=False, sparse=False
        )[:, 0]

    def halve(self, positions: Tensor) -> Tensor:
        """Whether each class lies past its group's weighted median. Neither half is empty."""
        order = positions.argsort(stable=True)
        order = order[self.group[order].argsort(stable=True)]
        shares = self.shares[order]
        is_upper = shares.cumsum(0) - shares / 2 - self.group > 0.5
        is_upper[self.starts], is_upper[self.starts + self.sizes - 1] = False, True
        return torch.empty_like(is_upper).index_copy_(0, order, is_upper)

    def split(self, generator: torch.Generator) -> Tensor:
        """Starts from the principal axis, then turns toward the line between the halves' means."""
        positions = torch.randn(len(self.group), generator=generator)
        for _ in range(POWER_ITERATIONS):
            positions = self.project(self.weighted_sums(positions))
        is_upper = self.halve(positions)
        for _ in range(REFINEMENTS):
            is_upper = self.halve(self.project(self.weighted_sums(is_upper)))
        return is_upper


def cluster_parent_edges(
    vectors: np.ndarray, counts: NDArray[np.float64], generator: torch.Generator | None
) -> NDArray[np.int64]:
    seed = int(draw_seed(getattr(generator, "device", torch.device("cpu")), generator))
    inner = len(vectors) - 1
    # An unseen class counts for a little, so that a group of them is still halved evenly.
    counts = np.maximum(counts, counts[counts > 0].min() / 4 if counts.any() else 1)
    with torch.device("cpu"), torch.no_grad():
        random = torch.Generator().manual_seed(seed)
        points = torch.from_numpy(
            (vectors / max(float(vectors.max()), -float(vectors.min()), 1e-300)).astype(np.float32)
        )
        weights, classes = torch.from_numpy(counts), torch.arange(inner + 1)
        parent_edges = torch.full((2 * inner + 1,), -1)
        sizes, first_node = torch.tensor([inner + 1]), 0  # Nodes are numbered level by level.
        while first_node < inner:
            level = _Level(points, weights[classes], sizes)
            halves = 2 * level.group + level.split(random)
            half_sizes = halves.bincount()
            is_leaf = half_sizes[halves] == 1
            parent_edges[inner + classes[is_leaf]] = 2 * first_node + halves[is_leaf]
            next_node, larger = first_node + len(sizes), (half_sizes > 1).nonzero()[:, 0]
            parent_edges[next_node : next_node + len(larger)] = 2 * first_node + larger
            order = halves.argsort(stable=True)
            order = order[~is_leaf[order]]
            points, classes, sizes, first_node = points[order], classes[order], half_sizes[larger], next_node
    return parent_edges.numpy()
