"""`DistributedDataParallel` for models with sparse or sharded tables."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel.distributed import DistributedDataParallel, _DDPJoinHook, _find_tensors

from .._core.table_module import TableModule
from .broadcast import broadcast_, fixed_buffers
from .row_average import average_gradients
from .sharding import sharded_parameters


def data_parallel(
    model: nn.Module, *, sparse_parameters: Iterable[Tensor] = (), **ddp_options: Any
) -> DistributedDataParallel:
    """`DistributedDataParallel(model, **ddp_options)` in which sparse gradients travel as ids and rows.

    That holds for the tables of all modules with `sparse=True`, and for `sparse_parameters`: those that the
    model passes to a function with `sparse=True` itself. Tables from `shard_rows` stay sharded. Trees,
    sampling tables and boundaries are copied from rank 0 once, and not at every step.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    named = {sparse_parameters} if isinstance(sparse_parameters, Tensor) else set(sparse_parameters)
    sharded = sharded_parameters(model)
    if strangers := named - set(model.parameters()):
        raise ValueError(f"sparse_parameters must be parameters of the model, but {len(strangers)} are not")
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(
                f"{name} must be initialised or sharded first, got a parameter on the meta device"
            )
    return RowDataParallel(model, named, sharded, **ddp_options)


class RowDataParallel(DistributedDataParallel):
    """DDP reduces the dense parameters. The replicated tables follow when the backward pass ends."""

    def __init__(self, model: nn.Module, sparse: set[Tensor], sharded: set[Tensor], **options: Any) -> None:
        for module in model.modules():
            if isinstance(module, (TableModule, nn.Embedding, nn.EmbeddingBag)) and module.sparse:
                sparse = sparse | set(module.parameters(recurse=False))
        left_alone = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
        tables = [
            parameter
            for name, parameter in model.named_parameters()
            if parameter in sparse and parameter not in sharded and name not in left_alone
        ]
        buffers = [buffer for name, buffer in fixed_buffers(model).items() if name not in left_alone]
        hidden = left_alone | _names(model, {*tables, *sharded, *buffers})
        has_dense = any(p.requires_grad and name not in hidden for name, p in model.named_parameters())
        with _as_ddp_should_see(model, hidden, has_dense):
            super().__init__(model, **options)
        self._has_dense, self._has_shards = has_dense, bool(sharded)
        self._tables = [table for table in tables if table.requires_grad]
        ranks = sorted(dist.get_process_group_ranks(self.process_group))
        for table in sharded:
            if (owners := sorted(table.device_mesh.mesh.tolist())) != ranks:  # type: ignore[attr-defined]
                raise ValueError(f"a sharded table must lie on the group's ranks {ranks}, got ranks {owners}")
        if options.get("init_sync", True):
            broadcast_([*tables, *buffers], self.process_group)
        self._watch_tables()

    def __setstate__(self, state: dict[str, Any]) -> None:
        with _as_ddp_should_see(state["_modules"]["module"], set(), state["_has_dense"]):
            super().__setstate__(state)
        self._watch_tables()

    def __del__(self) -> None:
        # After `destroy_process_group`, the reducer must not be the group's last owner. It would hold the GIL
        # while it waits for Gloo's threads, which need the GIL to let go of their last tensors.
        for name in ("logger", "reducer"):
            vars(self).pop(name, None)

    def _watch_tables(self) -> None:
        self._expects_backward = self._is_queued = False
        for table in self._tables:
            hook = table.register_post_accumulate_grad_hook(functools.partial(_on_table, weakref.ref(self)))
            weakref.finalize(self, hook.remove)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        output = super().forward(*inputs, **kwargs)
        if self._tables and torch.is_grad_enabled():
            self._watch_output(output)
        return output

    @torch.compiler.disable
    def _watch_output(self, output: Any) -> None:
        """A rank whose loss uses no table must join the exchange too."""
        self._expects_backward, self._is_queued = self.require_backward_grad_sync, False
        for tensor in _find_tensors(output) if self._expects_backward else ():
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(lambda _: self._queue_average())

    def _queue_average(self) -> None:
        if not self._is_queued:
            self._is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._average)

    def _average(self, is_resting: bool = False) -> None:
        self._expects_backward = self._is_queued = False
        counts_resting = getattr(self, "_divide_by_initial_world_size", True)
        with torch.no_grad():
            average_gradients(self._tables, self.process_group, is_resting, counts_resting)

    def join_hook(self, **kwargs: Any) -> _DDPJoinHook:
        return _JoinHook(self, kwargs.get("divide_by_initial_world_size", True))

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> Any:
        if self._has_shards and enable and not throw_on_early_termination:
            raise ValueError(
                "with sharded tables, join needs throw_on_early_termination=True, since a rank that stops "
                "takes its rows along. Or let that rank go on with empty batches."
            )
        return super().join(divide_by_initial_world_size, enable, throw_on_early_termination)


class _JoinHook(_DDPJoinHook):
    """What a rank does once it has run out of batches."""

    def main_hook(self) -> None:
        ddp = self.ddp
        if ddp._has_dense:
            super().main_hook()
        else:  # The other ranks' reducers never send anything.
            ddp._check_and_sync_module_buffers()
            ddp.require_forward_param_sync = ddp._check_global_requires_backward_grad_sync(True)
        if ddp.require_forward_param_sync and ddp._tables:
            ddp._average(is_resting=True)

    def post_hook(self, is_last_joiner: bool) -> None:
        super().post_hook(is_last_joiner)
        broadcast_(self.ddp._tables, self.ddp.process_group, self.ddp._authoritative_rank)


def _on_table(wrapper: weakref.ref[RowDataParallel], _: Tensor) -> None:
    """Serves a loss that did not come out of `forward` in a form that can be searched for tensors."""
    if (ddp := wrapper()) is not None and ddp._expects_backward:
        ddp._queue_average()


def _names(model: nn.Module, tensors: set[Tensor]) -> set[str]:
    """All names, since a tied table has several. DDP spells the root's own both with and without a dot."""
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {dot + name for name, tensor in named if tensor in tensors for dot in ("", ".")}


@contextlib.contextmanager
def _as_ddp_should_see(model: Any, hidden: set[str], has_dense: bool) -> Iterator[None]:
    """Hides tensors from DDP's constructor, and leaves the model as it was.

    DDP refuses a model with nothing to reduce, so it is then shown a parameter that never has a gradient.
    """
    state = vars(model)
    before = state.get("_ddp_params_and_buffers_to_ignore")
    state["_ddp_params_and_buffers_to_ignore"] = hidden
    if not has_dense and (trained := [each for each in model.parameters() if each.requires_grad]):
        model._parameters["_stand_in"] = nn.Parameter(torch.zeros(1, device=trained[0].device))
    try:
        yield
    finally:
        model._parameters.pop("_stand_in", None)
        del state["_ddp_params_and_buffers_to_ignore"]
        if before is not None:
            state["_ddp_params_and_buffers_to_ignore"] = before
