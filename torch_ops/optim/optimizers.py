"""SGD, Adagrad and AdamW for dense and sparse gradients alike.

A dense gradient is treated as PyTorch's optimizer of the same name treats it in float32. Under a sparse one,
each row is a parameter of its own, which has a gradient only in the steps that touch it.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._core.checks import check_choice
from .base import Group, RowOptimizer, check_number
from .rules import ADAGRAD, ADAMW, MOMENTUM, PLAIN_SGD, ROWWISE_ADAGRAD, Options, Rule


class SGD(RowOptimizer):
    """`torch.optim.SGD`. A row that a sparse gradient does not touch neither decays nor coasts."""

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, momentum: float = 0, weight_decay: float = 0
    ) -> None:
        super().__init__(params, dict(lr=lr, momentum=momentum, weight_decay=weight_decay))

    def _rule(self, group: Group) -> tuple[Rule, Options]:
        options = (float(group["lr"]), float(group["weight_decay"]), float(group["momentum"]), 0.0, 0.0)
        return MOMENTUM if options[2] else PLAIN_SGD, options


class Adagrad(RowOptimizer):
    """`torch.optim.Adagrad`. A row that a sparse gradient does not touch does not decay.

    `rowwise=True` keeps one accumulator per row, which grows by the mean of the row's squared gradient.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        rowwise: bool = False,
    ) -> None:
        defaults = dict(lr=lr, weight_decay=weight_decay, initial_accumulator_value=initial_accumulator_value)
        super().__init__(params, defaults | dict(eps=eps, rowwise=rowwise))

    def _check(self, group: Group) -> None:
        super()._check(group)
        check_choice("rowwise", group["rowwise"], (False, True))

    def _rule(self, group: Group) -> tuple[Rule, Options]:
        options = (float(group["lr"]), float(group["weight_decay"]), 0.0, 0.0, float(group["eps"]))
        return ROWWISE_ADAGRAD if group["rowwise"] else ADAGRAD, options


class AdamW(RowOptimizer):
    """`torch.optim.AdamW`. Under sparse gradients each row counts its own steps, and rests between them."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))

    def _check(self, group: Group) -> None:
        super()._check(group)
        if not isinstance(group["betas"], Sequence) or len(group["betas"]) != 2:
            raise ValueError(f"betas must be a pair of numbers, got {group['betas']!r}")
        for index, beta in enumerate(group["betas"]):
            check_number(f"betas[{index}]", beta, below=1)
        if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
            raise ValueError("AdamW decouples the weight decay, got decoupled_weight_decay=False")

    def _rule(self, group: Group) -> tuple[Rule, Options]:
        beta1, beta2 = group["betas"]
        lr, weight_decay, eps = float(group["lr"]), float(group["weight_decay"]), float(group["eps"])
        return ADAMW, (lr, weight_decay, float(beta1), float(beta2), eps)
