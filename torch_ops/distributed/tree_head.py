"""`HierarchicalSigmoid` on a sharded table. Every rank holds the whole tree."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import accumulator_dtype
from .._core.ids import checked_ids
from ..heads.hierarchical import HierarchicalSigmoid, random_descent
from ..ops import conventions
from ..ops.hsigmoid_loss import edge_losses
from ..ops.rows import row_logits
from ..ops.tree_log_prob import leaf_log_probs
from ..trees.walks import path_edges
from .exchange import Pool, collective
from .head import ShardedHead
from .tree_search import LogitsAt, likeliest_leaves


class ShardedHierarchicalSigmoid(ShardedHead, HierarchicalSigmoid):
    @collective
    def loss(
        self, input: Tensor, target: Tensor, sample_weight: Tensor | None, reduction: str | None = None
    ) -> Tensor:
        conventions.check_table(input, self.weight, self.bias)
        conventions.check_target(input, target)
        sample_weight = conventions.flat_sample_weight(input, sample_weight)
        code = conventions.reduction_code(reduction or self.reduction, self.ignore_index)
        target = checked_ids(target.flatten(), self.num_classes, self.ignore_index, "target")
        edges = path_edges(target, self.tree.parent_edges)
        nodes, positions = F.pad(edges.flatten() >> 1, (0, 1), value=-1).unique(return_inverse=True)
        positions = positions[:-1].view(edges.shape).masked_fill(edges < 0, -1)
        logits = row_logits(conventions.as_rows(input), positions, *self._rows(nodes), True, False)
        loss = conventions.reduce_losses(edge_losses(logits, edges).sum(1), target >= 0, sample_weight, code)
        return conventions.shaped_like_examples(loss, input)

    def _log_prob(self, input: Tensor) -> Tensor:
        weight, bias = self._held_table()
        logits = self._all_logits(
            input, weight, None if bias is None else bias.to(accumulator_dtype(bias.dtype))
        )
        return leaf_log_probs(logits.T, self.tree.parent_edges)

    def _logits_at(self, input: Tensor) -> LogitsAt:
        """Sends the examples to all ranks once. From then on only node ids and logits travel."""
        pool, (weight, bias) = Pool(self.weight, input), self._held_table()

        def logits_at(nodes: Tensor) -> Tensor | None:
            if not pool.widen(nodes.shape[1] if (nodes >= 0).any() else 0):
                return None
            held = pool.gather_ids(nodes)
            if len(weight):
                logits = row_logits(pool.queries, held, weight, bias, True, False)
            else:
                logits = pool.queries.new_zeros(held.shape)
            return F.pad(pool.answers(logits).sum(1), (0, nodes.shape[1] - pool.width))

        return logits_at

    def _topk(self, input: Tensor, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
        exclude, input = self._excluded(input, exclude), input.to(accumulator_dtype(input.dtype))
        return likeliest_leaves(self._logits_at(input), self.tree, input, k, exclude)

    def _sample(self, input: Tensor, draws: int, seed: Tensor) -> Tensor:
        logits_at = self._logits_at(input)
        return random_descent(
            lambda nodes, is_inner: logits_at(torch.where(is_inner, nodes, -1)),
            self.tree.edge_vertices,
            seed,
            len(input),
            draws,
        )
