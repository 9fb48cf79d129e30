"""Everything that a head does with its `weight` and `bias`, when this process holds them whole.

`distributed/table.py` has the same methods for a table whose rows are spread over ranks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.ids import checked_ids
from ..ops.linear_cross_entropy import cross_entropy
from ..ops.logits import Logits, all_logits
from ..ops.product import operand_dtype
from ..ops.quantile_classes import quantile_classes
from ..ops.rank_counts import rank_counts
from ..ops.rows import lookup_rows
from ..ops.table_scan import TableSums
from ..ops.table_sums import table_sums
from ..ops.topk_logits import top_classes
from ..ops.tree_log_prob import TreeModel, tree_log_prob
from ..ops.tree_rank import tree_rank
from ..ops.tree_sample import tree_sample
from ..ops.tree_topk import tree_topk
from ..trees import Tree


class LocalTable:
    """Made anew for each call, since users and PyTorch replace a module's parameters at any time."""

    is_whole = True  # whether a loss can take `weight` and `bias` as they are, or needs `rows_at`

    def __init__(self, weight: Tensor, bias: Tensor | None, sparse: bool) -> None:
        self.weight, self.bias, self.sparse = weight, bias, sparse

    @staticmethod
    def call(method: Callable[..., Any], head: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs one of a head's public methods."""
        return method(head, *args, **kwargs)

    def checked_ids(self, ids: Tensor, limit: int, absent: int, name: str) -> Tensor:
        return checked_ids(ids, limit, absent, name)

    # The rows that this process holds.

    def held_ids(self, rows: int | None = None) -> Tensor:
        """Of this table, or of one with another number of `rows`."""
        return torch.arange(self.weight.shape[0] if rows is None else rows, device=self.weight.device)

    def held_part(self, by_row: Tensor) -> Tensor:
        return by_row

    def held(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias

    def held_after_resize(self, parameter: Tensor, rows: int) -> Tensor:
        """Those of the parameter's rows that this process holds once there are `rows`."""
        return parameter[:rows]

    def spread(self, part: Tensor, rows: int) -> Tensor:
        """A tensor of `rows` rows that is laid out as the table is, from each process's part."""
        return part

    def collected(self, part: Tensor) -> Tensor:
        """The same as a plain tensor, which every process holds whole."""
        return part

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over the processes."""
        return tensor

    def generator(self) -> torch.Generator | None:
        """For the starting values of the held rows."""
        return None

    def rows_at(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """The weight and bias at 1-D ids, in the accumulator's dtype. Id -1 gets zeros."""
        bias = None if self.bias is None else lookup_rows(self.bias, ids, sparse=self.sparse)
        return lookup_rows(self.weight, ids, sparse=self.sparse), bias

    # Passes over a row per class. `logits` describes the held rows, and ids are those of the whole table.

    def logits(self, input: Tensor, bias: Tensor | None, exclude: Tensor | None, **options: Any) -> Logits:
        """`bias` is for the held rows, and `options` are those of `Logits.of`."""
        return Logits.of(input, self.weight, bias, exclude=exclude, **options)

    def all_logits(self, logits: Logits) -> Tensor:
        return all_logits(logits)

    def sums(self, logits: Logits, ids: Tensor, wanted: Sequence[str]) -> TableSums:
        return table_sums(logits, ids, wanted=wanted)

    def cross_entropy(
        self,
        logits: Logits,
        target: Tensor,
        *,
        reduction: str,
        sample_weight: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        return cross_entropy(logits, target, reduction=reduction, sample_weight=sample_weight, **options)

    def top_classes(self, logits: Logits, k: int, normalizer: bool) -> tuple[Tensor, Tensor, Tensor]:
        return top_classes(logits, k, normalizer=normalizer)

    def rank_counts(self, logits: Logits, ids: Tensor) -> Tensor:
        """(N, T) for (N, T) targets."""
        counts = [rank_counts(logits, target)[0][:, None] for target in ids.unbind(1)]
        return torch.cat([ids[:, :0], *counts], 1)

    def quantile_classes(self, logits: Logits, points: Tensor) -> Tensor:
        return quantile_classes(logits, points)

    # Searches in a tree that has a row per inner node. `input` is (N, D), and `exclude` (1 or N, E).

    def _tree_model(self, tree: Tree, input: Tensor) -> TreeModel:
        edges = tree.parent_edges, tree.edge_vertices
        if input.is_meta:
            edges = edges[0].to("meta"), edges[1].to("meta")
        return TreeModel(self.weight, self.bias, *edges, operand_dtype(input, self.weight))

    def tree_log_prob(self, tree: Tree, input: Tensor) -> Tensor:
        return tree_log_prob(input, *self._tree_model(tree, input))

    def tree_topk(self, tree: Tree, input: Tensor, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
        return tree_topk(input, self._tree_model(tree, input), k, exclude)

    def tree_rank(self, tree: Tree, input: Tensor, target: Tensor, exclude: Tensor | None) -> Tensor:
        return tree_rank(input, *self._tree_model(tree, input), target, exclude)

    def tree_sample(self, tree: Tree, input: Tensor, draws: int, seed: Tensor) -> Tensor:
        return tree_sample(input, self.weight, self.bias, tree.edge_vertices, seed, draws)
