import torch
from torch import Tensor

from .._core.checks import check_integer
from ..ops.conventions import as_rows
from ..ops.hsigmoid_loss import checked_hsigmoid_loss, checked_parent_edges
from ..trees import Tree
from ..trees.walks import pruned_tree
from .head import Head
from .table import LocalTable


class HierarchicalSigmoid(Head):
    """An output layer whose exact loss costs O(log V) an example, and whose `topk` and `sample` are fast too.

    The classes are the leaves of a binary tree: see `hsigmoid_loss`. `Head` has the methods. A loss cannot
    `exclude` classes, since that would change the decisions along every path that leads to one.

    Args:
        in_features: D, the size of an input.
        num_classes: V. `weight` is `(V - 1, D)`, a row per inner node.
        tree: it is copied. By default the complete tree.
        bias: whether each node has a bias, which starts at zero.
        sparse: whether the gradients hold only the rows on the targets' paths.
        ignore_index: a target that has no loss.
        reduction: "none", "sum", or "mean" over the examples that are not ignored.
        device: of the parameters and the tree.
        dtype: of the parameters.

    Example:
        >>> tree = torch_ops.Tree.huffman(1 / torch.arange(1, 1001))
        >>> head = torch_ops.HierarchicalSigmoid(16, 1000, tree=tree)
        >>> input = torch.randn(4, 16)
        >>> head(input, torch.tensor([3, 1, 4, 1])).backward()
        >>> head.topk(input, 5)[1].shape
        torch.Size([4, 5])
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        tree: Tree | None = None,
        bias: bool = True,
        sparse: bool = False,
        ignore_index: int = -100,
        reduction: str = "mean",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_integer("num_classes", num_classes, 1)
        if tree is not None and not isinstance(tree, Tree):
            raise TypeError(f"tree must be a Tree, got {type(tree).__name__}")
        if tree is not None and tree.num_classes != num_classes:
            raise ValueError(f"tree must have num_classes={num_classes}, got {tree.num_classes}")
        super().__init__(
            in_features,
            num_classes,
            bias=bias,
            sparse=sparse,
            ignore_index=ignore_index,
            reduction=reduction,
            device=device,
            dtype=dtype,
        )
        self.tree = self._own_copy(Tree.complete(num_classes) if tree is None else tree)
        self.reset_parameters()

    def _num_rows(self) -> int:
        return self.num_classes - 1

    def _size_mismatch(self, rows: int) -> str:
        return (
            f"weight must have {self._num_rows()} rows for a tree of {self.num_classes} classes, got {rows}. "
            "Its rows are the inner nodes, so it cannot be tied to an embedding of the classes."
        )

    def _loss(
        self,
        table: LocalTable,
        input: Tensor,
        target: Tensor,
        sample_weight: Tensor | None,
        exclude: Tensor | None,
        reduction: str | None = None,
    ) -> Tensor:
        if exclude is not None:
            raise ValueError("exclude must be None in a tree's loss and nll. Use it in topk and rank.")
        weight, bias, parent_edges = table.weight, table.bias, checked_parent_edges(self.tree, table.weight)
        ignore_index = self.ignore_index
        if not table.is_whole:
            target = table.checked_ids(target, self.num_classes, ignore_index, "target")
            nodes, target, parent_edges = pruned_tree(target, parent_edges)
            weight, bias = table.rows_at(nodes)
            ignore_index = -1
        reduction, sparse = reduction or self.reduction, table.sparse and table.is_whole
        return checked_hsigmoid_loss(
            input, target, weight, bias, parent_edges, sample_weight, ignore_index, reduction, sparse
        )

    def _nll(self, table: LocalTable, input: Tensor, target: Tensor, exclude: Tensor | None) -> Tensor:
        return self._loss(table, input, target, None, exclude, reduction="none")

    def _log_prob(self, table: LocalTable, input: Tensor) -> Tensor:
        return table.tree_log_prob(self.tree, as_rows(input))

    def _topk(
        self, table: LocalTable, input: Tensor, k: int, exclude: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return table.tree_topk(self.tree, as_rows(input), k, _by_example(exclude, input))

    def _predict(self, table: LocalTable, input: Tensor) -> Tensor:
        return table.tree_topk(self.tree, as_rows(input), 1, None)[1]

    def _rank(self, table: LocalTable, input: Tensor, ids: Tensor, exclude: Tensor | None) -> Tensor:
        return table.tree_rank(self.tree, as_rows(input), ids[:, 0], _by_example(exclude, input))[:, None]

    def _sample(self, table: LocalTable, input: Tensor, draws: int, seed: Tensor) -> Tensor:
        return table.tree_sample(self.tree, as_rows(input), draws, seed)


def _by_example(exclude: Tensor | None, input: Tensor) -> Tensor | None:
    """(1, E) or (N, E)."""
    if exclude is None:
        return None
    return as_rows(exclude if exclude.dim() == 1 else exclude.expand(*input.shape[:-1], -1))
