"""What the optimizers share: the step, following a resized table, and loading state without rounding it."""

import functools
import inspect
import math
import numbers
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.optim import Optimizer

from .._core import private, resizing, shards
from ..ops.summed_rows import checked_indices, gradient_rows
from ..ops.update_rows import Options, State, update_rows_
from .fused import add_sparse, fused_step, suits_fused_code, suits_sparse_addition
from .sharing import claims_of_backward, unshare_gradient
from .state import fitted_state, local_state, resize_state

Group = dict[str, Any]
# Options of PyTorch's optimizers that would change the result, and may come with a group or a checkpoint.
_UNSUPPORTED = ("amsgrad", "dampening", "differentiable", "lr_decay", "maximize", "nesterov")


def check_number(name: str, value: Any, below: float = math.inf) -> None:
    is_number = isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)
    if not (is_number and 0 <= value < below):
        raise ValueError(f"{name} must be a number in [0, {below}), got {value!r}")


def _with_lr_tensor(options: Options, lr: Tensor, weight: Tensor) -> Options:
    """The rate is read on the weight's device, so that a step neither waits for it nor captures its value."""
    if lr.is_cpu and not weight.is_cpu:
        return options._replace(lr=float(lr))
    return options._replace(lr_tensor=lr.to(weight.device).reshape(()))


class RowOptimizer(Optimizer):
    """A subclass checks a group's options, and names its rule."""

    follows_resized_tables = True

    def __init__(self, params: Any, defaults: Group) -> None:
        self._check(defaults)
        self._hooked: set[int] = set()
        self._forget()
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        self._follow_resizes()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_hooked", set())
        self._forget()
        for _, param in self._each_param():
            self._watch(param)

    def _forget(self) -> None:
        self._zero_row_steps: dict[int, tuple[Tensor, int | None]] = {}
        self._resizes_followed: dict[int, int] = {}
        self._resizes_checked = -1

    def _rule(self, group: Group, lr: float) -> tuple[str, Options]:
        raise NotImplementedError

    def _check(self, group: Group) -> None:
        for name in ("lr", "weight_decay", "momentum", "eps", "initial_accumulator_value"):
            if name in group:
                check_number(name, group[name])
        for name in _UNSUPPORTED:
            if group.get(name):
                raise ValueError(f"{type(self).__name__} has no option {name}, got {name}={group[name]!r}")

    def _each_param(self) -> Iterator[tuple[Group, Tensor]]:
        return ((group, param) for group in self.param_groups for param in group["params"])

    def _watch(self, param: Tensor) -> None:
        """From now on, notices if the parameter is resized, or gets a gradient that is another's memory."""
        self._resizes_followed[id(param)] = len(resizing.former_rows(param))
        if param.requires_grad and param.is_leaf and id(param) not in self._hooked:
            self._hooked.add(id(param))
            weakref.finalize(self, param.register_post_accumulate_grad_hook(unshare_gradient).remove)

    def _follow_resizes(self) -> None:
        if self._resizes_checked == resizing.count:
            return
        for group, param in self._each_param():
            if sizes := resizing.former_rows(param)[self._resizes_followed.get(id(param), 0) :]:
                resize_state(self.state.get(param, {}), group, kept=min(*sizes, len(param)), rows=len(param))
                self._watch(param)
        self._resizes_checked = resizing.count

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check(self.defaults | param_group)
        # The method's decorator only hides it from the compiler, and takes a second to import that.
        inspect.unwrap(Optimizer.add_param_group)(self, param_group)
        for param in self.param_groups[-1]["params"]:
            self._watch(param)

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
            return (observed if private.is_step_observed(self) else func)(self, *args, **kwargs)

        return step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. If it raises, nothing has changed.

        Args:
            closure: computes the loss and its gradients first. Its result is returned.
        """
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
        claims_of_backward.clear()
        was_enabled = torch.is_grad_enabled()
        private.set_grad_enabled(False)
        try:
            self._follow_resizes()
            new_states, calls = self._plan()
            for function, arguments in calls:
                function(*arguments)
        finally:
            private.set_grad_enabled(was_enabled)
        for param, state in new_states.items():
            self.state[param] = state
            self._watch(param)

    def _plan(self) -> tuple[dict[Tensor, Any], list[tuple[Callable[..., None], tuple[Any, ...]]]]:
        """All that can fail, before anything changes. Returns new state, and the calls that make the step."""
        new_states = {}
        calls: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        for group in self.param_groups:
            lr = group["lr"]
            lr_is_tensor = isinstance(lr, Tensor)
            rule, group_options = self._rule(group, 0.0 if lr_is_tensor else float(lr))
            batches: dict[Any, tuple[list[Tensor], list[Tensor], list[State]]] = {}
            for param in group["params"]:
                if (grad := param.grad) is None:
                    continue
                if grad.shape != param.shape:  # The parameter's data was replaced after the backward pass.
                    raise ValueError(f"a gradient must have shape {param.shape}, got {grad.shape}")
                is_dtensor = shards.is_dtensor(param)
                weight, saved = param.to_local() if is_dtensor else param, self.state.get(param)
                state: Any = local_state(weight, rule, saved or {}, is_dtensor)
                if state is None or saved is None:
                    new_states[param] = fitted_state(param, rule, group, saved or {})
                    state = local_state(weight, rule, new_states[param], is_dtensor)
                options = _with_lr_tensor(group_options, lr, weight) if lr_is_tensor else group_options
                if not is_dtensor and suits_sparse_addition(rule, options, weight, grad):
                    checked_indices(private.sparse_parts(grad)[0], len(weight))
                    calls.append((add_sparse, (options, weight, grad)))
                    continue
                ids, values = gradient_rows(param, grad)
                if (
                    ids is None
                    and suits_fused_code(rule, weight, values)
                    and self._has_one_count(param, state)
                ):
                    if (batch := batches.get(key := (weight.device, weight.dtype))) is None:
                        batch = batches[key] = [], [], []
                        calls.append((fused_step, (rule, options, *batch)))
                    weights, grads, states = batch
                    weights.append(weight)
                    grads.append(values)
                    states.append(state)
                else:
                    calls.append((update_rows_, (weight, ids, values, rule, *state, *options)))
                if is_dtensor:  # A write to its shard does not count as one to it.
                    calls.append((torch.autograd.graph.increment_version, (param,)))
        return new_states, calls

    def _has_one_count(self, param: Tensor, state: State) -> bool:
        """Whether one step count serves all rows, as PyTorch's fused code needs.

        It remembers the version at which `row_step` was all zero, so as not to wait for a GPU each step.
        """
        if (row_step := state.row_step) is None:
            return True
        seen, version = self._zero_row_steps.get(id(param), (None, None))
        if seen is not row_step or version not in (None, private.version_of(row_step)):
            version = None if row_step.any() else private.version_of(row_step)
            self._zero_row_steps[id(param)] = row_step, version
        return version is not None

    def state_dict(self) -> dict[str, Any]:
        """As `torch.optim.Optimizer.state_dict`. After a sharded `resize`, every rank must call it."""
        self._follow_resizes()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies the state, which PyTorch would round to each parameter's dtype. Takes PyTorch's own too."""
        states = {}

        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups = [self.defaults | group for group in saved["param_groups"]]
            for group, own in zip(groups, self.param_groups):
                self._check(group)
                rule, _options = self._rule(group, lr=0.0)
                for key, param in zip(group["params"], own["params"]):
                    if key in saved["state"]:
                        states[param] = fitted_state(param, rule, group, saved["state"][key])
            return {"state": {}, "param_groups": groups}

        # As hooks, so that they run after the user's pre-hooks and before the user's post-hooks.
        with (
            torch.no_grad(),
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)


@private.outside_the_compiler
def _update_eagerly(optimizer: RowOptimizer) -> None:
    optimizer._update()
