import numpy as np
from numpy.typing import NDArray


def parent_edges_of_paths(nodes: np.ndarray, bits: np.ndarray) -> NDArray[np.int64]:
    if nodes.ndim != 2 or not len(nodes) or bits.shape != nodes.shape:
        raise ValueError(
            f"nodes and bits must both have shape (num_classes, L), got {nodes.shape} and {bits.shape}"
        )
    nodes, bits, inner = nodes.astype(np.int64), bits.astype(np.int64), len(nodes) - 1
    present = nodes != -1
    lengths = present.sum(1)
    _refuse(present & ((nodes < 0) | (nodes >= inner)), f"nodes must be in [0, {inner}), or -1 as padding")
    _refuse(present[:, 1:] & ~present[:, :-1], "nodes must be padded at the end only")
    _refuse(present & (bits != 0) & (bits != 1), "bits must be 0 or 1")
    if not inner:
        return np.array([-1], dtype=np.int64)
    _refuse(lengths[:, None] == 0, "nodes must give every class a path")

    edges = np.where(present, 2 * nodes + bits, -1)
    if (nodes[:, 0] != nodes[0, 0]).any():  # Leaf first. Padding stays at the end.
        edges = np.take_along_axis(
            edges, (lengths[:, None] - 1 - np.arange(nodes.shape[1])) % nodes.shape[1], 1
        )
    _refuse(edges[:, :1] >> 1 != edges[0, 0] >> 1, "nodes must all begin, or all end, at one root")
    vertices = np.roll(edges >> 1, -1, axis=1)  # where each edge leads
    vertices[np.arange(inner + 1), lengths - 1] = inner + np.arange(inner + 1)

    parent_edges, edge_vertices = np.full((2, 2 * inner + 1), -1, dtype=np.int64)
    parent_edges[vertices[present]], edge_vertices[edges[present]] = edges[present], vertices[present]
    _refuse(
        present & (edge_vertices[edges] != vertices),
        "nodes and bits must form a tree, but a branch leads to two places",
    )
    reached_twice = (parent_edges[vertices] != edges) | (vertices == edges[0, 0] >> 1)
    _refuse(present & reached_twice, "nodes and bits must form a tree, but a node is reached in two ways")
    # V leaves need V - 1 nodes with two branches each, and no more nodes exist. So the tree is full.
    return parent_edges.copy()


def _refuse(faults: np.ndarray, rule: str) -> None:
    if faults.any():
        raise ValueError(f"{rule}; see the path of class {np.argwhere(faults)[0, 0]}")
