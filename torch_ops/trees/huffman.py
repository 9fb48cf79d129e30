import numpy as np
from numpy.typing import NDArray


def huffman_parent_edges(counts: NDArray[np.float64]) -> NDArray[np.int64]:
    """Huffman's two-queue method, with many merges to a round.

    No node that is still to be made weighs less than the two lightest items together, so all items up to
    that weight can be paired off at once. The least weight at least doubles every two rounds. On ties,
    classes go before nodes and older nodes before newer, which gives the shallowest of the optimal trees.
    """
    classes, nodes = len(counts), len(counts) - 1
    order = np.argsort(counts, kind="stable")
    leaf_weights, leaf_vertices = counts[order], order + nodes
    node_weights = np.empty(nodes)  # in order of making; the i-th is node `nodes - 1 - i`, so the root is 0
    parent_edges = np.full(nodes + classes, -1, dtype=np.int64)
    leaf = node = made = 0  # the heads of both queues, and the tail of the second
    while made < nodes:
        limit = np.sort(np.concatenate([leaf_weights[leaf : leaf + 2], node_weights[node:made][:2]]))[
            :2
        ].sum()
        leaf_end = leaf + int(leaf_weights[leaf:].searchsorted(limit, "right"))
        node_end = node + int(node_weights[node:made].searchsorted(limit, "right"))
        weights = np.concatenate([leaf_weights[leaf:leaf_end], node_weights[node:node_end]])
        vertices = np.concatenate([leaf_vertices[leaf:leaf_end], nodes - 1 - np.arange(node, node_end)])
        paired = np.argsort(weights, kind="stable")[: len(weights) // 2 * 2]

        parent_edges[vertices[paired]] = 2 * (nodes - made) - 1 - np.arange(len(paired))
        node_weights[made : made + len(paired) // 2] = weights[paired[::2]] + weights[paired[1::2]]
        leaves_taken = int(np.count_nonzero(paired < leaf_end - leaf))
        leaf, node, made = leaf + leaves_taken, node + len(paired) - leaves_taken, made + len(paired) // 2
    return parent_edges
