"""`DistributedDataParallel` for models with sparse or sharded tables."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from .._core import private_distributed as private
from .._core.table_module import TableModule
from .broadcast import broadcast_, fixed_buffers, share_counts, streaming_counts
from .row_average import average_gradients
from .sharding import sharded_parameters


def data_parallel(
    model: nn.Module, *, sparse_parameters: Iterable[Tensor] = (), **ddp_options: Any
) -> DistributedDataParallel:
    """`DistributedDataParallel(model, **ddp_options)` in which sparse gradients travel as ids and rows.

    That holds for the tables of all modules with `sparse=True`. Tables from `shard_rows` stay sharded. Trees,
    sampling tables and boundaries are copied from rank 0 once, and not at every step. Every rank must call it.

    Args:
        model: the same architecture on every rank, on its device.
        sparse_parameters: tables that the model itself passes to a function with `sparse=True`.
        ddp_options: any keywords of `DistributedDataParallel`.

    Returns:
        A `DistributedDataParallel`. After a backward pass, every rank has the mean of all ranks' gradients.

    Example:
        >>> import torch.distributed as dist
        >>> from torch_ops.distributed import data_parallel
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> model = data_parallel(torch_ops.HierarchicalSigmoid(8, 1000, sparse=True))
        >>> model(torch.randn(4, 8), torch.tensor([1, 2, 3, 999])).backward()
        >>> model.module.weight.grad.is_sparse
        True
        >>> dist.destroy_process_group()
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
        left_alone = private.ignored_by_ddp(model)
        tables = [
            parameter
            for name, parameter in model.named_parameters()
            if parameter in sparse and parameter not in sharded and name not in left_alone
        ]
        fixed = {name: tensor for name, tensor in fixed_buffers(model).items() if name not in left_alone}
        hidden = left_alone | fixed.keys() | _names(model, {*tables, *sharded})
        has_dense = any(p.requires_grad and name not in hidden for name, p in model.named_parameters())
        with _as_ddp_should_see(model, hidden, has_dense):
            super().__init__(model, **options)
        self._has_dense, self._has_shards = has_dense, bool(sharded)
        self._counts_resting = True
        self._tables = [table for table in tables if table.requires_grad]
        ranks = sorted(dist.get_process_group_ranks(self.process_group))
        for table in sharded:
            if (owners := sorted(table.device_mesh.mesh.tolist())) != ranks:  # type: ignore[attr-defined]
                raise ValueError(f"a sharded table must lie on the group's ranks {ranks}, got ranks {owners}")
        if options.get("init_sync", True):
            broadcast_([*tables, *fixed.values()], self.process_group)
        self._watch_tables()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with _as_ddp_should_see(self.module, set(), self._has_dense):
            super().__setstate__(state)
        self._watch_tables()

    def release_group(self) -> None:
        """Lets go of the process group, after which the wrapper is of no use."""
        # The reducer must not be the group's last owner. It would hold the GIL while it waits for Gloo's
        # threads, which need the GIL to let go of their last tensors.
        for name in ("logger", "reducer", "process_group"):
            vars(self).pop(name, None)

    __del__ = release_group

    def _watch_tables(self) -> None:
        self._expects_backward = self._is_queued = False
        self._counters = streaming_counts(self.module)
        for counter in self._counters:
            counter.unshared = []
        for table in self._tables:
            hook = table.register_post_accumulate_grad_hook(functools.partial(_on_table, weakref.ref(self)))
            weakref.finalize(self, hook.remove)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        output = super().forward(*inputs, **kwargs)
        if (self._tables or self._counters) and torch.is_grad_enabled():
            self._watch_output(output)
        return output

    @torch.compiler.disable
    def _watch_output(self, output: Any) -> None:
        """A rank whose loss uses no table must join the exchange too."""
        self._expects_backward, self._is_queued = self.require_backward_grad_sync, False
        for tensor in private.tensors_in(output) if self._expects_backward else ():
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(lambda _: self._queue_average())

    def _queue_average(self) -> None:
        if not self._is_queued:
            self._is_queued = True
            private.after_this_backward(self._average)

    def _average(self, is_resting: bool = False) -> None:
        self._expects_backward = self._is_queued = False
        share_counts(self._counters, self.process_group)
        if not self._tables:
            return
        with torch.no_grad():
            average_gradients(
                self._tables, self.process_group, is_resting=is_resting, counts_resting=self._counts_resting
            )

    def join_hook(self, **kwargs: Any) -> Any:
        self._counts_resting = kwargs.get("divide_by_initial_world_size", True)
        return _JoinHook(self, super().join_hook(**kwargs))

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


class _JoinHook(JoinHook):
    """What a rank does once it has run out of batches."""

    def __init__(self, ddp: RowDataParallel, dense_hook: JoinHook) -> None:
        self.ddp, self.dense_hook = ddp, dense_hook

    def main_hook(self) -> None:
        ddp = self.ddp
        if ddp._has_dense:
            self.dense_hook.main_hook()
        else:
            ddp.require_forward_param_sync = private.shadow_forward(ddp)
        if ddp.require_forward_param_sync and (ddp._tables or ddp._counters):
            ddp._average(is_resting=True)

    def post_hook(self, is_last_joiner: bool) -> None:
        self.dense_hook.post_hook(is_last_joiner)
        group = self.ddp.process_group
        last = torch.tensor(group.rank() if is_last_joiner else -1, device=self.ddp.device)
        dist.all_reduce(last, dist.ReduceOp.MAX, group)
        broadcast_(self.ddp._tables, group, source=int(last))


def _on_table(wrapper: weakref.ref[RowDataParallel], _: Tensor) -> None:
    """Serves a loss that did not come out of `forward` in a form that can be searched for tensors."""
    if (ddp := wrapper()) is not None and ddp._expects_backward:
        ddp._queue_average()


def _names(model: nn.Module, tensors: set[Tensor]) -> set[str]:
    """All names, since a tied table has several. DDP spells the root's own both with and without a dot."""
    named = model.named_parameters(remove_duplicate=False)
    return {dot + name for name, tensor in named if tensor in tensors for dot in ("", ".")}


@contextlib.contextmanager
def _as_ddp_should_see(model: Any, hidden: set[str], has_dense: bool) -> Iterator[None]:
    """Hides tensors from DDP's constructor, and leaves the model as it was.

    DDP refuses a model with nothing to reduce, so it is then shown a parameter that never has a gradient.
    """
    trained = [] if has_dense else [each for each in model.parameters() if each.requires_grad]
    if trained:
        model.register_parameter("_stand_in", nn.Parameter(torch.zeros(1, device=trained[0].device)))
    try:
        with private.ignoring(model, hidden):
            yield
    finally:
        if trained:
            delattr(model, "_stand_in")
