"""The likeliest classes of a tree: by a pruned search, and where that gives up, by scoring all classes."""

import torch
from torch import Tensor

from .._build.backends import uses_kernels
from .._core.private import is_transformed
from .._core.registration import Kernel, is_traced
from .logits import without_classes
from .topk_logits import best_of, fake_top
from .tree_log_prob import TREE_ARGUMENTS, TreeModel, log_prob_blocks, on_model, tree_log_prob


def tree_topk(input: Tensor, model: TreeModel, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
    """(N, k) log-probabilities and classes. `exclude` is (1 or N, E), in range or -1."""
    if is_traced(input):
        return _one_step(input, *model, k, exclude)
    if is_transformed() or not uses_kernels(input):
        return _by_scoring_all(input, model, k, exclude)
    values, classes, unfinished = _search(input, model.weight, model.bias, model.edge_vertices, k, exclude)
    if unfinished.shape[0]:
        examples = unfinished[:, 0]
        exclude = None if exclude is None else exclude.expand(input.shape[0], -1)[examples]
        # In the search's own precision, so that an example's result does not depend on its batch.
        model = model._replace(operands=model.weight.dtype)
        values[examples], classes[examples] = _by_scoring_all(input[examples], model, k, exclude)
    return values, classes


def _by_scoring_all(input: Tensor, model: TreeModel, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
    exclude = None if exclude is None else exclude.expand(input.shape[0], -1)
    found = [
        best_of(without_classes(log_probs, None if exclude is None else exclude[examples]), None, k)
        for examples, log_probs in log_prob_blocks(input, model)
    ]
    return torch.cat([values for values, _ in found]), torch.cat([classes for _, classes in found])


def _at_once(input: Tensor, model: TreeModel, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
    return best_of(without_classes(tree_log_prob(input, *model), exclude), None, k)


def _fake_search(
    input: Tensor, weight: Tensor, bias: Tensor, edges: Tensor, k: int, _: Tensor
) -> tuple[Tensor, ...]:
    unfinished = edges.new_empty(torch.library.get_ctx().new_dynamic_size(), 1)
    return *fake_top(input, weight, k), unfinished


# Both wait for a GPU, to learn which examples are unfinished.
_search = Kernel(
    "_tree_search(Tensor input, Tensor weight, Tensor? bias, Tensor edge_vertices, SymInt k, Tensor? exclude)"
    " -> (Tensor, Tensor, Tensor)",
    fake=_fake_search,
    tags=(torch.Tag.cudagraph_unsafe,),
).op

_one_step = Kernel(
    f"_tree_topk({TREE_ARGUMENTS}, SymInt k, Tensor? exclude) -> (Tensor, Tensor)",
    fake=on_model(lambda input, model, k, exclude: fake_top(input, model.weight, k)),
    aten=on_model(tree_topk),
    portable=on_model(_at_once),
    tags=(torch.Tag.cudagraph_unsafe,),
)
