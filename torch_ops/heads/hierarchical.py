from collections.abc import Callable

import torch
from torch import Tensor

from .._core.checks import accumulator_dtype, check_integer
from .._core.ids import checked_ids
from .._core.private import is_transformed
from .._core.randomness import random_uniform
from .._core.registration import Kernel
from ..ops.hsigmoid_loss import hsigmoid_loss
from ..ops.rows import aten_row_logits
from ..ops.table_pass import best_of, block_size, fake_top, without_classes
from ..ops.tree_log_prob import tree_log_prob
from ..trees import Tree
from ..trees.walks import damaged_tree
from .head import Head


class HierarchicalSigmoid(Head):
    """An output layer whose exact loss costs O(log V) per example. See `hsigmoid_loss`.

    `tree` is copied, and is the complete tree by default. `weight` is (V - 1, in_features), a row per inner
    node. With `sparse=True` the gradients hold only the rows on the targets' paths.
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
            in_features, num_classes, num_classes - 1, bias, sparse, ignore_index, reduction, device, dtype
        )
        self.tree = self.own_copy(Tree.complete(num_classes) if tree is None else tree)
        self.reset_parameters()

    def loss(
        self, input: Tensor, target: Tensor, sample_weight: Tensor | None, reduction: str | None = None
    ) -> Tensor:
        return hsigmoid_loss(
            input,
            target,
            self.weight,
            self.bias,
            tree=self.tree,
            sample_weight=sample_weight,
            ignore_index=self.ignore_index,
            reduction=reduction or self.reduction,
            sparse=self.sparse,
        )

    def nll(self, input: Tensor, target: Tensor) -> Tensor:
        return self.loss(input, target, None, "none")

    def _log_prob(self, input: Tensor) -> Tensor:
        edges = self.tree.parent_edges.to(input.device), self.tree.edge_vertices.to(input.device)
        return tree_log_prob(input, self.weight, self.bias, *edges)

    def _topk(self, input: Tensor, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
        return _tree_topk(
            input, self.weight, self.bias, self.tree.parent_edges, self.tree.edge_vertices, k, exclude
        )

    def _sample(self, input: Tensor, draws: int, seed: Tensor) -> Tensor:
        return _tree_sample(input, self.weight, self.bias, self.tree.edge_vertices, seed, draws)


def _aten_tree_topk(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    parent_edges: Tensor,
    edge_vertices: Tensor,
    k: int,
    exclude: Tensor | None,
) -> tuple[Tensor, Tensor]:
    weight, classes = weight.to(accumulator_dtype(weight.dtype)), len(weight) + 1
    exclude = (
        input.new_empty(1, 0, dtype=torch.int64)
        if exclude is None
        else checked_ids(exclude, classes, -1, "exclude")
    )
    size = max(block_size(input, 2 * classes), 4)
    model = weight, None if bias is None else bias.to(weight.dtype), parent_edges, edge_vertices
    found = [
        best_of(without_classes(tree_log_prob(rows, *model), excluded), None, k)
        for rows, excluded in zip(input.split(size), exclude.expand(len(input), -1).split(size))
    ]
    return torch.cat([values for values, _ in found]), torch.cat([ids for _, ids in found])


def _aten_tree_sample(
    input: Tensor, weight: Tensor, bias: Tensor | None, edge_vertices: Tensor, seed: Tensor, draws: int
) -> Tensor:
    def logits_at(node: Tensor, is_inner: Tensor) -> Tensor | None:
        return aten_row_logits(input, node, weight, bias, False, False) if _any(is_inner) else None

    return random_descent(logits_at, edge_vertices, seed, len(input), draws)


def random_descent(
    logits_at: Callable[[Tensor, Tensor], Tensor | None],
    edge_vertices: Tensor,
    seed: Tensor,
    examples: int,
    draws: int,
) -> Tensor:
    """(N, draws) classes. `logits_at(nodes, is_inner)` gives None once no walk is at an inner node."""
    nodes = len(edge_vertices) // 2
    positions = torch.arange(examples * draws, device=seed.device).view(examples, draws)
    vertex = edge_vertices[-1].expand(positions.shape)
    for step in range(nodes + 1):
        if _any((vertex < 0) | (vertex > 2 * nodes)):
            break
        is_inner = vertex < nodes
        node = torch.where(is_inner, vertex, 0)
        if (logits := logits_at(node, is_inner)) is None:
            return (vertex - nodes).contiguous()
        bit = random_uniform(seed, positions + step * positions.numel()) < logits.double().sigmoid()
        vertex = torch.where(is_inner, edge_vertices[2 * node + bit], vertex)
    raise damaged_tree()


def _any(mask: Tensor) -> bool:
    """Under `vmap`, whether it holds anywhere in any of the mapped examples."""
    return bool((torch.func.debug_unwrap(mask) if is_transformed() else mask).any())


_tree_topk = Kernel(
    "_tree_topk(Tensor input, Tensor weight, Tensor? bias, Tensor parent_edges, Tensor edge_vertices, SymInt k,"
    " Tensor? exclude) -> (Tensor, Tensor)",
    fake=lambda input, weight, bias, parents, vertices, k, exclude: fake_top(input, weight, k),
    aten=_aten_tree_topk,
)

_tree_sample = Kernel(
    "_tree_sample(Tensor input, Tensor weight, Tensor? bias, Tensor edge_vertices, Tensor seed, SymInt draws)"
    " -> Tensor",
    fake=lambda input, weight, bias, vertices, seed, draws: seed.new_empty(input.shape[0], draws),
    aten=_aten_tree_sample,
)
