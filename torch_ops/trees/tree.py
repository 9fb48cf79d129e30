from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.checks import check_integer, check_tensor
from .._core.fixed_state import Counts, Structure, as_array, checked_counts
from .._core.ids import checked_ids
from .cluster import cluster_parent_edges
from .from_paths import parent_edges_of_paths
from .huffman import huffman_parent_edges
from .walks import path_edges, sums_from_root


class Tree(Structure):
    """A full binary tree whose leaves are the classes. Make one with a class method.

    Vertices 0 to V - 2 are the inner nodes, and vertex V - 1 + c is class c. Edge `2 * node + bit` leaves a
    node. Two buffers of 2V - 1 entries hold the tree, whatever its shape: `parent_edges[vertex]` is the edge
    into a vertex (-1 at the root), and `edge_vertices[edge]` is its inverse (with the root last).
    """

    parent_edges: Tensor
    edge_vertices: Tensor

    def __init__(self, parent_edges: np.ndarray) -> None:
        super().__init__()
        edge_vertices = np.empty_like(parent_edges)
        edge_vertices[parent_edges] = np.arange(len(parent_edges))
        self.register_buffer("parent_edges", torch.from_numpy(parent_edges))
        self.register_buffer("edge_vertices", torch.from_numpy(edge_vertices))

    @classmethod
    def complete(cls, num_classes: int) -> "Tree":
        """The balanced tree: at step j from the leaf, `c = class + V` has node `(c >> j + 1) - 1`, bit `c >> j & 1`."""
        check_integer("num_classes", num_classes, 1)
        return cls(np.arange(-1, 2 * num_classes - 2, dtype=np.int64))

    @classmethod
    def huffman(cls, counts: Counts) -> "Tree":
        """The tree with the least mean depth, and among those the shallowest. Counts may be zero."""
        return cls(huffman_parent_edges(checked_counts(counts, may_be_all_zero=True)))

    @classmethod
    def cluster(
        cls, vectors: Any, counts: Counts | None = None, *, generator: torch.Generator | None = None
    ) -> "Tree":
        """A tree in which classes with similar `vectors` (V, D) share long paths, and frequent ones are shallow.

        Good vectors are each class's mean input to the head, after some training on another tree.
        """
        points = as_array("vectors", vectors, "biuf", "numbers")
        if points.ndim != 2 or not points.size:
            raise ValueError(f"vectors must have shape (num_classes, features), got {points.shape}")
        if not np.isfinite(points).all():
            raise ValueError(
                f"vectors must be finite, got NaN or infinity for class {np.argwhere(~np.isfinite(points))[0, 0]}"
            )
        weights = np.ones(len(points)) if counts is None else checked_counts(counts, may_be_all_zero=True)
        if len(weights) != len(points):
            raise ValueError(f"counts must have shape ({len(points)},) to match vectors, got {weights.shape}")
        return cls(cluster_parent_edges(points, weights, generator))

    @classmethod
    def from_paths(cls, nodes: Any, bits: Any) -> "Tree":
        """The tree in which class c has the path `nodes[c]`, `bits[c]`.

        Both are (V, L), root first or leaf first, and `nodes` is padded at the end with -1. The paths must
        form one full binary tree on the nodes 0 to V - 2, which keep their ids.
        """
        return cls(
            parent_edges_of_paths(
                as_array("nodes", nodes, "iu", "integers"), as_array("bits", bits, "biu", "integers")
            )
        )

    @property
    def num_classes(self) -> int:
        return (self.parent_edges.shape[0] + 1) // 2

    @property
    def depths(self) -> Tensor:
        """(V,): the length of each class's path."""
        steps = self.parent_edges.new_ones(self.parent_edges.shape[0] - 1, 1)
        return sums_from_root(steps, self.parent_edges)[:, 0]

    def paths(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """Nodes and bits, each (*, L): root first, and padded with -1 to the longest of these paths."""
        check_tensor("target", target, (torch.int64,), self.parent_edges)
        edges = path_edges(checked_ids(target, self.num_classes, None, "target"), self.parent_edges)
        from_leaf = (
            (edges >= 0).sum(-1, keepdim=True) - 1 - torch.arange(edges.shape[-1], device=edges.device)
        )
        edges = edges.gather(-1, from_leaf % max(edges.shape[-1], 1))
        return edges >> 1, torch.where(edges < 0, -1, edges & 1)

    def extra_repr(self) -> str:
        return f"num_classes={self.num_classes}"
