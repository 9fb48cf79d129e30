"""One optimizer step on chosen rows of a parameter. `csrc/common/update_rows.h` has the kernels' arithmetic.

The rules are "sgd", "momentum", "adagrad", "rowwise_adagrad" and "adamw".
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import accumulator_dtype
from .._core.registration import Kernel


class State(NamedTuple):
    """A (V, D) parameter's state. It is contiguous, and None where the rule has none."""

    mean: Tensor | None = None  # (V, D): the momentum, or AdamW's first moment
    squares: Tensor | None = None  # (V, D), or (V,) for row-wise Adagrad
    row_step: Tensor | None = None  # (V,): a row's AdamW count is this plus `step`
    step: Tensor | None = None  # (): dense steps
    remainder: Tensor | None = None  # (V, D): what rounding took from a half parameter


class Options(NamedTuple):
    lr: float
    weight_decay: float
    beta1: float = 0.0  # also the momentum
    beta2: float = 0.0
    eps: float = 0.0
    lr_tensor: Tensor | None = None  # (), on the parameter's device. It is read there, in place of `lr`.


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(values.shape + (1,) * (like.dim() - values.dim()))


def _descend(weight: Tensor, options: Options, numerator: Tensor, denominator: Tensor | None = None) -> None:
    lr = options.lr
    if options.lr_tensor is not None:
        numerator, lr = numerator * options.lr_tensor, 1
    if denominator is None:
        weight.sub_(numerator, alpha=lr)
    else:
        weight.addcdiv_(numerator, denominator, value=-lr)


def _adagrad(weight: Tensor, gradient: Tensor, squares: Tensor, options: Options) -> None:
    if squares.dim() == weight.dim():
        squares.addcmul_(gradient, gradient)
    elif weight.numel():
        norms = torch.linalg.vector_norm(gradient.flatten(1), dim=1)
        squares.addcmul_(norms, norms, value=len(weight) / weight.numel())
    _descend(weight, options, gradient, _by_row(squares.sqrt().add_(options.eps), weight))


def _one_minus_power(beta: float, steps: Tensor) -> Tensor:
    """Without the cancellation that would cost 1 - 0.999**t three digits."""
    return (steps * (math.log(beta) if beta else -math.inf)).expm1_().neg_()


def _adamw(
    weight: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor, steps: Tensor, options: Options
) -> None:
    steps = _by_row(steps.to(weight.dtype), weight)
    mean.lerp_(gradient, 1 - options.beta1)
    squares.mul_(options.beta2).addcmul_(gradient, gradient, value=1 - options.beta2)
    mean_correction = _one_minus_power(options.beta1, steps)
    root_scale = _one_minus_power(options.beta2, steps).rsqrt_().mul_(mean_correction)
    if options.weight_decay:
        lr = options.lr if options.lr_tensor is None else options.lr_tensor
        weight.mul_(1 - lr * options.weight_decay)
    _descend(weight, options, mean, squares.sqrt().mul_(root_scale).add_(mean_correction, alpha=options.eps))


def _step(rule: str, weight: Tensor, gradient: Tensor, rows: State, options: Options) -> None:
    """Updates `weight` and `rows` in place. All of them hold the same rows."""
    if rule == "adamw":
        _adamw(weight, gradient, rows.mean, rows.squares, rows.row_step + rows.step, options)  # type: ignore[arg-type, operator]
        return
    if options.weight_decay:
        gradient = gradient.add(weight, alpha=options.weight_decay)
    if rows.squares is not None:
        _adagrad(weight, gradient, rows.squares, options)
    else:
        _descend(
            weight, options, gradient if rows.mean is None else rows.mean.mul_(options.beta1).add_(gradient)
        )


def _aten_update_rows(
    param: Tensor,
    ids: Tensor | None,
    values: Tensor,
    rule: str,
    mean: Tensor | None,
    squares: Tensor | None,
    row_step: Tensor | None,
    step: Tensor | None,
    remainder: Tensor | None,
    *hyperparameters: Any,
) -> None:
    state, options = State(mean, squares, row_step, step, remainder), Options(*hyperparameters)
    gradient = values.to(accumulator_dtype(param.dtype))
    gathered = []

    def rows_of(table: Tensor) -> Tensor:
        if ids is None or table is step:
            return table
        gathered.append((table, table.index_select(0, ids[0])))
        return gathered[-1][1]

    weight, rows = rows_of(param), State(*[None if table is None else rows_of(table) for table in state])
    if (counter := rows.step if ids is None else rows.row_step) is not None:
        counter.add_(1)
    if rows.remainder is None:
        _step(rule, weight, gradient, rows, options)
    else:
        # A remainder that no longer rounds to the weight belongs to a value that has been overwritten.
        precise = rows.remainder.masked_fill_((weight + rows.remainder).to(weight.dtype) != weight, 0).add_(
            weight
        )
        _step(rule, precise, gradient, rows, options)
        precise.sub_(weight.copy_(precise)).nan_to_num_(0, 0, 0)
    for table, updated in gathered:
        table.index_copy_(0, ids[0], updated)  # type: ignore[index]


# Steps the rows at `ids`, (1, rows), as `summed_rows` gives them; or all rows, if there are no ids. After the
# rule come the fields of a `State`, and then those of an `Options`.
update_rows_ = Kernel(
    "_update_rows_(Tensor(a!) param, Tensor? ids, Tensor values, str rule, Tensor(b!)? mean,"
    " Tensor(c!)? squares, Tensor(d!)? row_step, Tensor(e!)? step, Tensor(f!)? remainder, float lr,"
    " float weight_decay, float beta1, float beta2, float eps, Tensor? lr_tensor) -> ()",
    fake=lambda *_: None,
    aten=_aten_update_rows,
)
