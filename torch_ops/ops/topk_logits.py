"""The k best classes of a table, found without holding N x V values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import export
from .._core.checks import accumulator_dtype, check_integer
from .._core.registration import Kernel
from .conventions import check_table
from .logits import OUTSIDE, SCHEMA, Logits, by_examples, on_logits, without_classes


def topk_logits(
    input: Tensor, weight: Tensor, bias: Tensor | None, k: int, *, exclude: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The k largest of `input . weight[class] + bias[class]`, and their classes. It is exact.

    When fewer than k classes remain, the rest are class -1 at -inf. An example with a NaN logit gets class -1
    at NaN throughout. Ties break in any order. The logits have no gradient, and are float32 for half inputs.

    Args:
        input: (*, D).
        weight: (V, D).
        bias: (V,), (V, 1) or None.
        k: how many classes to give.
        exclude: classes to leave out, padded with -1: (E,), or (*, E) with leading dimensions that broadcast.

    Returns:
        The logits and the classes, (*, k) each, best first.

    Example:
        >>> weight = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
        >>> torch_ops.topk_logits(torch.tensor([2.0, 1.0]), weight, None, 2, exclude=torch.tensor([0]))
        (tensor([3., 1.]), tensor([2, 1]))
    """
    check_table(input, weight, bias)
    values, classes, _ = top_classes(Logits.of(input, weight, bias, exclude=exclude), k)
    return values.view(*input.shape[:-1], k), classes.view(*input.shape[:-1], k)


def top_classes(logits: Logits, k: int, normalizer: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """The best logits and classes, (N, k), and if asked the log-sum-exp of all, excluded ones included."""
    check_integer("k", k, 0)
    return _topk_logits(*logits.detached(), k, normalizer=normalizer)


def best_of(values: Tensor, classes: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    """The k best of each row. Missing ones are class -1 at -inf, and a row with a NaN is all -1 at NaN."""
    best, columns = _largest(values, k)
    classes = columns if classes is None else classes.gather(1, columns)
    padding = (0, k - best.shape[1])
    best, classes = F.pad(best, padding, value=-torch.inf), F.pad(classes, padding)
    best = torch.where(best[:, :1].isnan(), torch.nan, best)
    return best, torch.where(best > -torch.inf, classes, -1)


def _largest(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    best, columns = values.topk(min(k, values.shape[1]))
    if export.is_for_onnx():  # PyTorch puts a NaN first, and ONNX anywhere.
        best = torch.where(values.isnan().any(1, keepdim=True), torch.nan, best)
    return best, columns


def _aten_topk_logits(logits: Logits, k: int, normalizer: bool) -> tuple[Tensor, Tensor, Tensor]:
    def scan(block: Logits) -> tuple[Tensor, Tensor, Tensor]:
        excluded, best, log_sums = block.excluded(), None, []
        for first, chunk in block.chunks():
            if normalizer:
                log_sums.append(chunk.logsumexp(1).clamp(min=OUTSIDE))
            values, columns = _largest(without_classes(chunk, excluded, first), k)
            classes = columns + first
            if best is not None:
                values, classes = torch.cat([best[0], values], 1), torch.cat([best[1], classes], 1)
            best = best_of(values, classes, k)
        assert best is not None
        return *best, torch.stack(log_sums).logsumexp(0) if normalizer else values.new_empty(0)

    return by_examples(scan, logits)


def fake_top(input: Tensor, weight: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values = input.new_empty(input.shape[0], k, dtype=accumulator_dtype(weight.dtype))
    return values, input.new_empty(values.shape, dtype=torch.int64)


def _fake_topk_logits(logits: Logits, k: int, normalizer: bool) -> tuple[Tensor, Tensor, Tensor]:
    values, classes = fake_top(logits.input, logits.weight, k)
    return values, classes, values.new_empty(values.shape[0] if normalizer else 0)


_topk_logits = Kernel(
    f"_topk_logits({SCHEMA}, SymInt k, bool normalizer) -> (Tensor, Tensor, Tensor)",
    fake=on_logits(_fake_topk_logits),
    aten=on_logits(_aten_topk_logits),
    portable=on_logits(_aten_topk_logits),
)
