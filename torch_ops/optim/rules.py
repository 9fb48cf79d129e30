"""The update rules: their state, their ATen versions, and PyTorch's fused code for dense gradients.

`options` is always (lr, weight_decay, beta1, beta2, eps), where beta1 is also SGD's momentum.
`csrc/common/optim.h` has the kernels' arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import HALVES, accumulator_dtype
from .._core.registration import Kernel

Options = Sequence[float]
# How many of a parameter's dimensions a state tensor has.
PER_ELEMENT, PER_ROW, PER_PARAMETER = None, 1, 0


class Rule(NamedTuple):
    code: int
    state: dict[str, int | None]
    # (options, weight, gradient, *state) of some rows. It updates the weight and the state in place.
    aten: Callable[..., None]
    # (options, params, gradients, *state), each a list of contiguous tensors of one dtype and device.
    fused: Callable[..., None] | None


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(values.shape + (1,) * (like.dim() - values.dim()))


def _decayed(options: Options, weight: Tensor, gradient: Tensor) -> Tensor:
    return gradient.add(weight, alpha=options[1]) if options[1] else gradient


def _sgd(options: Options, weight: Tensor, gradient: Tensor, buffer: Tensor | None = None) -> None:
    lr, _, momentum, _, _ = options
    gradient = _decayed(options, weight, gradient)
    weight.sub_(gradient if buffer is None else buffer.mul_(momentum).add_(gradient), alpha=lr)


def _adagrad(options: Options, weight: Tensor, gradient: Tensor, total: Tensor) -> None:
    lr, _, _, _, eps = options
    gradient = _decayed(options, weight, gradient)
    if total.dim() == weight.dim():
        total.addcmul_(gradient, gradient)
    elif weight.numel():
        total += gradient.square().flatten(1).mean(1)
    weight.addcdiv_(gradient, _by_row(total.sqrt().add_(eps), weight), value=-lr)


def _adamw(
    options: Options, weight: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor, steps: Tensor
) -> None:
    lr, weight_decay, beta1, beta2, eps = options
    steps = _by_row(steps.double(), weight)
    mean.lerp_(gradient, 1 - beta1)
    squares.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    mean_share, root_share = 1 - beta1**steps, (1 - beta2**steps).sqrt()
    scale, shift = (mean_share / root_share).to(weight.dtype), (mean_share * eps).to(weight.dtype)
    weight.mul_(1 - lr * weight_decay).addcdiv_(mean, squares.sqrt().mul_(scale).add_(shift), value=-lr)


def _fused_sgd(options: Options, params: Any, grads: Any, buffers: Any = ()) -> None:
    lr, weight_decay, momentum, _, _ = options
    plain: dict[str, Any] = dict(dampening=0, nesterov=False, maximize=False, is_first_step=False)
    torch._fused_sgd_(params, grads, buffers, lr=lr, weight_decay=weight_decay, momentum=momentum, **plain)


def _fused_adagrad(options: Options, params: Any, grads: Any, totals: Any) -> None:
    lr, weight_decay, _, _, eps = options
    steps = [params[0].new_ones((), dtype=torch.float32)] * len(params)  # Only `lr_decay` looks at them.
    torch._fused_adagrad_(
        params, grads, totals, steps, lr=lr, lr_decay=0, weight_decay=weight_decay, eps=eps, maximize=False
    )


def _fused_adamw(
    options: Options, params: Any, grads: Any, means: Any, squares: Any, _: Any, steps: Any
) -> None:
    named: dict[str, Any] = dict(zip(("lr", "weight_decay", "beta1", "beta2", "eps"), options))
    torch._foreach_add_(steps, 1)
    torch._fused_adamw_(params, grads, means, squares, [], steps, amsgrad=False, maximize=False, **named)


# A row's AdamW count is `step`, the dense steps, plus `row_step`, the sparse ones that touched it.
_ADAMW_STATE = dict(exp_avg=PER_ELEMENT, exp_avg_sq=PER_ELEMENT, row_step=PER_ROW, step=PER_PARAMETER)
RULES = PLAIN_SGD, MOMENTUM, ADAGRAD, ROWWISE_ADAGRAD, ADAMW = (
    Rule(0, {}, _sgd, _fused_sgd),
    Rule(1, dict(momentum_buffer=PER_ELEMENT), _sgd, _fused_sgd),
    Rule(2, dict(sum=PER_ELEMENT), _adagrad, _fused_adagrad),
    Rule(3, dict(sum=PER_ROW), _adagrad, None),
    Rule(4, _ADAMW_STATE, _adamw, _fused_adamw),
)


def _aten_update_rows(
    param: Tensor, indices: Tensor | None, values: Tensor, code: int, state: list[Tensor], options: Options
) -> None:
    rule, tables = RULES[code], [param, *state]
    ids = None if indices is None else indices[0]
    step = tables.pop(4) if rule is ADAMW else None
    rows = tables if ids is None else [table.index_select(0, ids) for table in tables]
    weight, *moments = rows
    if param.dtype in HALVES:
        weight = moments.pop().add_(weight)
    if step is not None:
        (step if ids is None else moments[2]).add_(1)
        moments[2] = moments[2] + step
    rule.aten(options, weight, values.to(accumulator_dtype(param.dtype)), *moments)
    if param.dtype in HALVES:
        weight.sub_(rows[0].copy_(weight)).nan_to_num_(0, 0, 0)
    if ids is not None:
        for table, updated in zip(tables, rows):
            table.index_copy_(0, ids, updated)


# One step on the rows at `indices`, (1, rows), which are distinct; on all rows if there are none. `state` is
# in the rule's order. For a half parameter it ends with the remainder: the float32 weight minus the half one.
update_rows_ = Kernel(
    "_update_rows_(Tensor(a!) param, Tensor? indices, Tensor values, int rule, Tensor(b!)[] state,"
    " float[] options) -> ()",
    fake=lambda *_: None,
    aten=_aten_update_rows,
)
