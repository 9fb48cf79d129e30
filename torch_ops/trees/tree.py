from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.arrays import Counts, as_array, checked_counts
from .._core.checks import check_integer, check_tensor
from .._core.fixed_state import FixedState, State, fixed_tensor
from .._core.ids import checked_ids
from .cluster import cluster_parent_edges
from .from_paths import parent_edges_of_paths
from .huffman import huffman_parent_edges
from .walks import path_edges, sums_from_root


class Tree(FixedState):
    """A full binary tree whose leaves are the classes, for `HierarchicalSigmoid` and `hsigmoid_loss`.

    Make one with `complete`, `huffman`, `cluster` or `from_paths`. It is a module: move it with `.to(device)`.

    Vertices 0 to V - 2 are the inner nodes, and vertex V - 1 + c is class c. Edge `2 * node + bit` leaves a
    node. Two tensors of 2V - 1 entries hold the tree, whatever its shape: `parent_edges[vertex]` is the edge
    into a vertex (-1 at the root), and `edge_vertices[edge]` is its inverse (with the root last).

    Args:
        parent_edges: that array, as the class methods compute it.

    Example:
        >>> tree = torch_ops.Tree.huffman([8, 4, 2, 1])
        >>> tree.num_classes, tree.depths.tolist()
        (4, [1, 2, 3, 3])
    """

    parent_edges: Tensor = fixed_tensor("parent_edges")
    edge_vertices: Tensor = fixed_tensor("edge_vertices")

    def __init__(self, parent_edges: np.ndarray) -> None:
        super().__init__()
        edge_vertices = np.empty_like(parent_edges)
        edge_vertices[parent_edges] = np.arange(len(parent_edges))
        self._hold(
            {"parent_edges": torch.from_numpy(parent_edges), "edge_vertices": torch.from_numpy(edge_vertices)}
        )

    def _check_state(self, state: State) -> None:
        parent_edges, edge_vertices = state["parent_edges"].numpy(), state["edge_vertices"].numpy()
        vertices, nodes = len(parent_edges), len(parent_edges) // 2
        is_in_range = parent_edges.min() >= -1 and parent_edges.max() < vertices - 1
        if not is_in_range or (edge_vertices[parent_edges] != np.arange(vertices)).any():
            raise ValueError("parent_edges and edge_vertices are not each other's inverse")
        # Each round doubles how far up a node has looked. Above the root is -1, which the last entry keeps.
        above = np.append(parent_edges[:nodes] >> 1, -1)
        for _ in range(nodes.bit_length() + 1):
            if above.max() < 0:
                return
            above = above[above]
        raise ValueError("parent_edges has a cycle")

    @classmethod
    def complete(cls, num_classes: int) -> "Tree":
        """The balanced tree, which `hsigmoid_loss` and Paddle use by default.

        At step j from the leaf, `c = class + V` has node `(c >> j + 1) - 1` and bit `c >> j & 1`.

        Args:
            num_classes: V.

        Example:
            >>> torch_ops.Tree.complete(5).depths
            tensor([2, 2, 2, 3, 3])
        """
        check_integer("num_classes", num_classes, 1)
        if num_classes > 2**32:
            raise ValueError(f"num_classes must be at most 2**32, got {num_classes}")
        return cls(np.arange(-1, 2 * num_classes - 2, dtype=np.int64))

    @classmethod
    def huffman(cls, counts: Counts) -> "Tree":
        """The tree with the least mean depth, and among those the shallowest.

        Args:
            counts: `(V,)`, how often each class is a target. They may be zero.

        Example:
            >>> torch_ops.Tree.huffman([1, 1, 50]).depths
            tensor([2, 2, 1])
        """
        return cls(huffman_parent_edges(checked_counts(counts, may_be_all_zero=True)))

    @classmethod
    def cluster(
        cls, vectors: Any, counts: Counts | None = None, *, generator: torch.Generator | None = None
    ) -> "Tree":
        """A tree in which classes with similar `vectors` share long paths, and frequent ones are shallow.

        Args:
            vectors: `(V, D)`. Good ones are each class's mean input to the head, after some training on
                another tree.
            counts: `(V,)`, how often each class is a target. By default all are equal.
            generator: the source of the random starting directions.

        Example:
            >>> tree = torch_ops.Tree.cluster([[0.0], [9.0], [0.1], [9.1]])
            >>> _, bits = tree.paths(torch.arange(4))
            >>> bits[:, 0] == bits[0, 0]
            tensor([ True, False,  True, False])
        """
        points = as_array("vectors", vectors)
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

        The paths must form one full binary tree on the nodes 0 to V - 2, which keep their ids.

        Args:
            nodes: `(V, L)`, root first or leaf first, and padded at the end with -1.
            bits: `(V, L)`, the branch that is taken at each node: 0 or 1.

        Example:
            >>> torch_ops.Tree.from_paths([[0, -1], [0, 1], [0, 1]], [[0, 0], [1, 0], [1, 1]]).depths
            tensor([1, 2, 2])
        """
        return cls(
            parent_edges_of_paths(as_array("nodes", nodes, of="integers"), as_array("bits", bits, of="bits"))
        )

    @property
    def num_classes(self) -> int:
        """V."""
        return (self._in_use["parent_edges"].shape[0] + 1) // 2

    @property
    def depths(self) -> Tensor:
        """(V,): the length of each class's path."""
        steps = self.parent_edges.new_ones(self.parent_edges.shape[0] - 1, 1)
        return sums_from_root(steps, self.parent_edges)[:, 0]

    def paths(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """The way from the root to each class.

        Args:
            target: `(*)`, class ids.

        Returns:
            Nodes and bits, each `(*, L)`: root first, and padded with -1 to the longest of these paths.

        Example:
            >>> torch_ops.Tree.complete(4).paths(torch.tensor(2))
            (tensor([0, 2]), tensor([1, 0]))
        """
        check_tensor("target", target, (torch.int64, torch.int32), self.parent_edges)
        edges = path_edges(checked_ids(target.long(), self.num_classes, None, "target"), self.parent_edges)
        from_leaf = (
            (edges >= 0).sum(-1, keepdim=True) - 1 - torch.arange(edges.shape[-1], device=edges.device)
        )
        edges = edges.gather(-1, from_leaf % max(edges.shape[-1], 1))
        return edges >> 1, torch.where(edges < 0, -1, edges & 1)

    def extra_repr(self) -> str:
        return f"num_classes={self.num_classes}"
