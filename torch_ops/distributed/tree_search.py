"""The exact top-k of a tree whose logits come in rounds, so that few rounds matter more than few logits.

A node's log-probability bounds that of every class below it. A narrow beam first finds k good classes. A wide
depth-first search then visits only the nodes that beat the k-th best so far.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.ids import require
from ..ops.logits import block_size
from ..ops.topk_logits import best_of
from ..ops.tree_sample import LogitsAt
from ..trees import Tree
from ..trees.walks import damaged_tree

Frontier = tuple[Tensor, Tensor]  # log-probabilities and nodes, (N, X) each


def likeliest_leaves(
    logits_at: LogitsAt, tree: Tree, input: Tensor, k: int, exclude: Tensor
) -> tuple[Tensor, Tensor]:
    """`topk`'s results for `input` (N, D), which gives only the shape and dtype, and `exclude` (N, E)."""
    examples, inner = len(input), tree.num_classes - 1
    exclude = F.pad(exclude, (0, 1), value=tree.num_classes).sort().values.contiguous()
    scores, classes = best_of(input[:, :0], None, k)
    pending: list[Frontier] = []
    width, is_beam = max(k, 4), True

    def reach(log_probs: Tensor, edges: Tensor) -> None:
        """Follows edges, of which -1 leads to the root. Leaves compete for the result, and nodes wait."""
        nonlocal scores, classes
        vertices = tree.edge_vertices[edges]
        require(tree.parent_edges[vertices] == edges, damaged_tree)  # A cycle would never end.
        leaves = vertices - inner
        is_allowed = (leaves >= 0) & (exclude.gather(1, torch.searchsorted(exclude, leaves)) != leaves)
        found = torch.where(is_allowed | log_probs.isnan(), log_probs, -torch.inf)
        scores, classes = best_of(torch.cat([scores, found], 1), torch.cat([classes, leaves], 1), k)
        pending.append((log_probs.masked_fill(leaves >= 0, -torch.inf), vertices))

    def next_nodes() -> Frontier:
        nonlocal width, is_beam
        while pending and examples and k:
            log_probs, nodes = pending.pop()
            log_probs = torch.where(log_probs > scores[:, -1:], log_probs, -torch.inf)
            if alive := int((log_probs > -torch.inf).sum(1).max()):
                log_probs, nodes = best_of(log_probs, nodes, alive)
                if alive > width:
                    pending.append((log_probs[:, width:], nodes[:, width:]))
                return log_probs[:, :width], nodes[:, :width]
            if is_beam and pending:  # All that the beam passed over goes into one frontier.
                passed_log_probs, passed_nodes = zip(*pending)
                pending[:] = [(torch.cat(passed_log_probs, 1), torch.cat(passed_nodes, 1))]
            width, is_beam = max(block_size(input, 16 * examples), width), False
        return scores[:, :0], classes[:, :0]

    reach(input.new_zeros(examples, 1), classes.new_full((examples, 1), -1))
    while True:
        log_probs, nodes = next_nodes()
        if (logits := logits_at(nodes)) is None:
            return scores, classes
        if nodes.numel():
            edges = 2 * nodes.clamp(min=0)
            steps = F.logsigmoid(torch.cat([-logits, logits], 1))
            reach(log_probs.repeat(1, 2) + steps, torch.cat([edges, edges + 1], 1))
