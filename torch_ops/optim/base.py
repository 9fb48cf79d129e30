"""What the optimizers share: the step, and loading state without rounding it."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from .._core import shards
from .._core.checks import HALVES
from .gradients import gradient_rows
from .rules import ADAMW, RULES, Options, Rule, update_rows_
from .state import fitted_state, state_tensors

Group = dict[str, Any]
# Options of PyTorch's optimizers that would change the result, and may come with a group or a checkpoint.
_UNSUPPORTED = ("amsgrad", "dampening", "differentiable", "lr_decay", "maximize", "nesterov")


def check_number(name: str, value: Any, below: float = math.inf) -> None:
    is_number = isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)
    if not (is_number and 0 <= value < below):
        raise ValueError(f"{name} must be a number in [0, {below}), got {value!r}")


def _suits_pytorch(rule: Rule, weight: Tensor, grad: Tensor) -> bool:
    """PyTorch's fused code keeps no remainder for a half, and pays no regard to strides."""
    return (
        rule.fused is not None
        and weight.dtype not in HALVES
        and grad.dtype is weight.dtype
        and weight.is_contiguous()
        and grad.is_contiguous()
        and (weight.is_cpu or weight.is_cuda)
    )


class RowOptimizer(Optimizer):
    """A subclass checks a group's options, and names its rule."""

    def __init__(self, params: Any, defaults: Group) -> None:
        self._check(defaults)
        self._zero_row_steps: dict[int, tuple[Tensor, int | None]] = {}
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._zero_row_steps = {}

    def _rule(self, group: Group) -> tuple[Rule, Options]:
        raise NotImplementedError

    def _check(self, group: Group) -> None:
        for name in ("lr", "weight_decay", "momentum", "eps", "initial_accumulator_value"):
            if name in group:
                check_number(name, group[name])
        for name in _UNSUPPORTED:
            if group.get(name):
                raise ValueError(f"{type(self).__name__} has no option {name}, got {name}={group[name]!r}")

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check(self.defaults | param_group)
        # The method's decorator only hides it from the compiler, and takes a second to import that.
        inspect.unwrap(Optimizer.add_param_group)(self, param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    @staticmethod
    def profile_hook_step(func: Any) -> Any:
        """PyTorch's wrapper costs as much as a small step, so it runs only for a hook or a profiler."""
        observed = Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            is_observed = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or _global_optimizer_pre_hooks
                or _global_optimizer_post_hooks
                or torch.autograd.profiler._is_profiler_enabled
            )
            return (observed if is_observed else func)(self, *args, **kwargs)

        return step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. If it raises, nothing has changed."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if is_compiling():
            _update_eagerly(self)
        else:
            self._update()
        return loss

    def _update(self) -> None:
        was_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)  # `no_grad` would add a tenth to a small step.
        try:
            new_states, row_updates, batches = self._plan()
            for update in row_updates:
                update_rows_(*update)
            for (code, options, _, _), batch in batches.items():
                RULES[code].fused(options, *zip(*batch))  # type: ignore[misc]
        finally:
            torch._C._set_grad_enabled(was_enabled)
        self.state.update(new_states)

    def _plan(self) -> tuple[dict[Tensor, Any], list[Any], dict[Any, list[Any]]]:
        """All that can fail, before anything changes: new state, the kernels' arguments, and PyTorch's."""
        new_states, row_updates = {}, []
        batches: dict[Any, list[Any]] = {}
        for group in self.param_groups:
            rule, options = self._rule(group)
            for param in group["params"]:
                if (grad := param.grad) is None:
                    continue
                is_dtensor = shards.is_dtensor(param)
                weight, state = param.to_local() if is_dtensor else param, self.state.get(param)
                tensors = state_tensors(weight, rule, state or {}, is_dtensor)
                if tensors is None or state is None:
                    state = new_states[param] = fitted_state(param, rule, group, state or {})
                    tensors = state_tensors(weight, rule, state, is_dtensor) or []
                if grad.shape != param.shape:  # The parameter's data was replaced after the backward pass.
                    raise ValueError(f"a gradient must have shape {param.shape}, got {grad.shape}")
                indices, values = gradient_rows(param, grad, is_dtensor)
                if (
                    indices is None
                    and _suits_pytorch(rule, weight, values)
                    and (rule is not ADAMW or self._is_zero(param, tensors[2]))
                ):
                    key = (rule.code, options, weight.device, weight.dtype)
                    batches.setdefault(key, []).append((weight, values, *tensors))
                else:
                    row_updates.append((weight, indices, values, rule.code, tensors, options))
        return new_states, row_updates, batches

    def _is_zero(self, param: Tensor, row_step: Tensor) -> bool:
        """Whether one step count serves all rows, as PyTorch's fused code needs.

        It remembers the version at which the counts were all zero, so as not to wait for a GPU each step.
        """
        seen, version = self._zero_row_steps.get(id(param), (None, None))
        if seen is not row_step or version not in (None, row_step._version):
            version = None if row_step.any() else row_step._version
            self._zero_row_steps[id(param)] = row_step, version
        return version is not None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies the state, which PyTorch would round to each parameter's dtype. Takes PyTorch's own too."""
        states = {}

        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups = [self.defaults | group for group in saved["param_groups"]]
            for group, own in zip(groups, self.param_groups):
                self._check(group)
                for key, param in zip(group["params"], own["params"]):
                    if key in saved["state"]:
                        states[param] = fitted_state(param, self._rule(group)[0], group, saved["state"][key])
            return {"state": {}, "param_groups": groups}

        # As hooks, so that they run after the user's pre-hooks and before the user's post-hooks.
        with (
            torch.no_grad(),
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)


@torch._disable_dynamo
def _update_eagerly(optimizer: RowOptimizer) -> None:
    optimizer._update()
