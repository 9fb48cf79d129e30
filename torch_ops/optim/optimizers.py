"""SGD, Adagrad and AdamW for dense and sparse gradients alike.

A dense gradient is treated as PyTorch's optimizer of the same name treats it in float32. Under a sparse one,
each row is a parameter of its own, which has a gradient only in the steps that touch it.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._core.checks import check_choice
from ..ops.update_rows import Options
from .base import Group, RowOptimizer, check_number


class SGD(RowOptimizer):
    """Stochastic gradient descent with momentum, as `torch.optim.SGD`, for dense and sparse gradients.

    With `g = grad + weight_decay * w`, a step is `buffer = momentum * buffer + g` and `w -= lr * buffer`. A
    row that a sparse gradient does not touch neither decays nor coasts.

    Args:
        params: parameters of any shape, or dicts that define groups of them.
        lr: the learning rate. A one-element tensor is read on the device, at each step.
        momentum: if not 0, each parameter gets a `momentum_buffer` of its own shape.
        weight_decay: the factor of an L2 penalty.

    Example:
        >>> table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
        >>> optimizer = torch_ops.optim.SGD(table.parameters(), lr=0.5, momentum=0.9)
        >>> table(torch.tensor([2, 2])).sum().backward()
        >>> optimizer.step()
        >>> table.weight.tolist()
        [[0.0], [0.0], [-1.0]]
    """

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, momentum: float = 0, weight_decay: float = 0
    ) -> None:
        super().__init__(params, dict(lr=lr, momentum=momentum, weight_decay=weight_decay))

    def _rule(self, group: Group, lr: float) -> tuple[str, Options]:
        options = Options(lr, float(group["weight_decay"]), beta1=float(group["momentum"]))
        return "momentum" if options.beta1 else "sgd", options


class Adagrad(RowOptimizer):
    """Adagrad, as `torch.optim.Adagrad`, for dense and sparse gradients, and optionally by rows.

    With `g = grad + weight_decay * w`, a step is `sum += g**2` and `w -= lr * g / (sqrt(sum) + eps)`. A row
    that a sparse gradient does not touch does not decay.

    Args:
        params: parameters of any shape, or dicts that define groups of them.
        lr: the learning rate. A one-element tensor is read on the device, at each step.
        weight_decay: the factor of an L2 penalty.
        initial_accumulator_value: where `sum` starts.
        eps: keeps the denominator from zero.
        rowwise: gives a `(V, D)` parameter a `sum` of shape `(V,)`, which grows by the mean of a row's `g**2`.

    Example:
        >>> table = torch.nn.Embedding(3, 2, sparse=True)
        >>> optimizer = torch_ops.optim.Adagrad(table.parameters(), lr=0.1, rowwise=True)
        >>> table(torch.tensor([0, 2, 2])).sum().backward()
        >>> optimizer.step()
        >>> optimizer.state[table.weight]["sum"].round()
        tensor([1., 0., 4.])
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

    def _rule(self, group: Group, lr: float) -> tuple[str, Options]:
        options = Options(lr, float(group["weight_decay"]), eps=float(group["eps"]))
        return "rowwise_adagrad" if group["rowwise"] else "adagrad", options


class AdamW(RowOptimizer):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`, for dense and sparse gradients.

    Under sparse gradients each row counts its own steps, and rests between them: its averages stay as they
    are, and it does not decay.

    Args:
        params: parameters of any shape, or dicts that define groups of them.
        lr: the learning rate. A one-element tensor is read on the device, at each step.
        betas: how much of their past the averages of the gradient and of its square keep.
        eps: keeps the denominator from zero.
        weight_decay: a step multiplies the weight by `1 - lr * weight_decay`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(4, 8, sparse=True), torch.nn.Linear(8, 1))
        >>> optimizer = torch_ops.optim.AdamW(model.parameters(), lr=1e-2)
        >>> model(torch.tensor([1, 3])).sum().backward()
        >>> optimizer.step()
        >>> optimizer.state[model[0].weight]["row_step"]
        tensor([0., 1., 0., 1.])
    """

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

    def _rule(self, group: Group, lr: float) -> tuple[str, Options]:
        beta1, beta2 = group["betas"]
        return "adamw", Options(
            lr, float(group["weight_decay"]), float(beta1), float(beta2), float(group["eps"])
        )
