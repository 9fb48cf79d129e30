"""Walks on a tree's buffers in ATen. `Tree` describes the buffers. Class -1 has an empty path."""

from typing import Any

import torch
from torch import Tensor

from .._core.ids import may_look, require
from .._core.registration import Kernel
from .._core.small_arrays import Array, as_small_arrays, as_tensor, library_of


def damaged_tree() -> ValueError:
    return ValueError("the tree's buffers are damaged: they do not form a tree")


def complete_edges(target: Tensor, classes: int) -> Tensor:
    """(*, L): each class's edges in the complete tree, leaf first, padded with -1."""
    codes = torch.where(target < 0, 0, target + classes)[..., None]
    return ((codes >> torch.arange(int(classes - 1).bit_length(), device=target.device)) - 2).clamp(min=-1)


def _path_edges(target: Tensor, parent_edges: Tensor) -> Tensor:
    nodes = len(parent_edges) // 2
    ids, parents = as_small_arrays(target.numel(), target.flatten(), parent_edges)
    library, edges = library_of(ids), list[Array]()
    vertex = library.where(ids < 0, -1, ids + nodes)
    while len(ids):
        edge = library.where(vertex < 0, -1, parents.take(vertex))
        least, greatest = int(edge.min()), int(edge.max())
        if least < -1 or greatest >= 2 * nodes or (greatest >= 0 and len(edges) == nodes):
            raise damaged_tree()
        if greatest < 0:
            break
        edges.append(edge)
        vertex = edge >> 1
    if not edges:
        return target.new_empty((*target.shape, 0))
    return as_tensor(library.stack(edges, -1)).view(*target.shape, -1)


def _map_path_edges(info: Any, dims: tuple[int | None, ...], target: Tensor, parent_edges: Tensor) -> Any:
    if dims[1] is None:
        return path_edges(target, parent_edges), dims[0]
    targets = target.expand(info.batch_size, *target.shape) if dims[0] is None else target.movedim(dims[0], 0)
    paths = [path_edges(*pair) for pair in zip(targets, parent_edges.movedim(dims[1], 0))]
    longest = max(path.shape[-1] for path in paths)
    return torch.stack(
        [torch.nn.functional.pad(path, (0, longest - path.shape[-1]), value=-1) for path in paths]
    ), 0


# The same in any tree. L is the longest of these paths, so on a GPU this waits for the device.
path_edges: Kernel = Kernel(
    "_path_edges(Tensor target, Tensor parent_edges) -> Tensor",
    fake=lambda target, _: target.new_empty((*target.shape, torch.library.get_ctx().new_dynamic_size())),
    aten=_path_edges,
    vmap=_map_path_edges,
)


def sums_from_root(edge_values: Tensor, parent_edges: Tensor) -> Tensor:
    """(2V - 2, N) values on the edges to (V, N) sums over each class's path. Differentiable.

    Each round doubles the stretch of its path that a node has summed, so a depth of d takes log2(d) rounds.
    """
    nodes = parent_edges.shape[0] // 2
    if not nodes:
        return edge_values.sum(0, keepdim=True)
    can_check = may_look(edge_values)
    if can_check:
        require((parent_edges >= -1) & (parent_edges < 2 * nodes), damaged_tree)
    # A node past the last one stands above the root. It is its own parent, through an edge of value 0.
    edge_values = torch.cat([edge_values, edge_values.new_zeros(1, edge_values.shape[1])])
    edges = torch.nn.functional.pad(parent_edges[:nodes], (0, 1), value=-1) % (2 * nodes + 1)
    leaf_edges = parent_edges[nodes:]
    sums, above = edge_values.index_select(0, edges), edges >> 1
    for _ in range(int(nodes).bit_length()):
        if can_check and above.min() == nodes:
            break
        sums, above = sums + sums.index_select(0, above), above[above]
    if can_check:
        require(above == nodes, damaged_tree)
    return sums.index_select(0, leaf_edges >> 1) + edge_values.index_select(0, leaf_edges)


def pruned_tree(target: Tensor, parent_edges: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The R nodes on the targets' paths, ascending, and the targets and parent edges in a tree of those alone.

    R nodes have room for R + 1 classes, which is enough. Those that are no target are left without a path.
    """
    inner = parent_edges.shape[0] // 2
    classes, positions = target.unique(return_inverse=True)
    nodes = (path_edges(classes, parent_edges) >> 1).unique()
    nodes, is_class = nodes[nodes >= 0], classes >= 0
    edges = parent_edges[torch.cat([nodes, inner + classes[is_class]])]
    edges = torch.where(edges < 0, -1, 2 * torch.searchsorted(nodes, edges >> 1) + (edges & 1))
    edges = torch.nn.functional.pad(edges, (0, 2 * len(nodes) + 1 - len(edges)), value=-1)
    return nodes, positions - (~is_class).sum(), edges
