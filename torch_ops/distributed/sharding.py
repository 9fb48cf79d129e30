"""`shard_rows`: turns modules into their sharded kind in place."""

import functools
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, DTensor, Shard, distribute_tensor

from .._core.shards import held_rows
from ..bucketize import EmbeddingBags
from ..heads import Head
from .broadcast import broadcast_, check_same_shapes, fixed_buffers
from .embedding import ShardedEmbedding, ShardedEmbeddingBags
from .local_shard import from_shard
from .table import ShardedTable

ModuleT = TypeVar("ModuleT", bound=nn.Module)
# A head keeps its class, and gets another kind of table.
_SHARDED_KINDS: dict[type, type] = {nn.Embedding: ShardedEmbedding, EmbeddingBags: ShardedEmbeddingBags}
_TABLES = ("weight", "bias")


def shard_rows(module: ModuleT, mesh: DeviceMesh) -> ModuleT:
    """Splits the rows of the table of a head, `nn.Embedding` or `EmbeddingBags` over the ranks of a 1-D mesh, in place.

    Given a larger model, it shards every such module in it. `weight` and `bias` become DTensors with placement
    `Shard(0)`, so make the optimizer afterwards. They keep rank 0's values, or start afresh if they are on
    the meta device. Tied modules stay tied, and must all be sharded, in one call or in several.

    From then on every rank must make the same calls to the module, forward and backward, each with its own
    batch. A table's gradient is the mean over ranks.

    Args:
        module: a head, an embedding, or a model that contains some. It is returned.
        mesh: one-dimensional, with its ranks in the order of its process group.

    Example:
        >>> import torch.distributed as dist
        >>> from torch.distributed.tensor import init_device_mesh
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> head = torch_ops.SampledSoftmax(16, 1000, sparse=True, device="meta")
        >>> head = torch_ops.distributed.shard_rows(head, init_device_mesh("cpu", (1,)))
        >>> head.weight.placements
        (Shard(dim=0),)
        >>> dist.destroy_process_group()
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {type(module).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f"mesh must have one dimension, got shape {tuple(mesh.shape)}")
    if (ranks := mesh.mesh.tolist()) != dist.get_process_group_ranks(mesh.get_group()):
        raise ValueError(f"mesh must list its ranks in the order of its process group, got {ranks}")
    owners = _owners(module)
    if not owners:
        raise TypeError(
            f"module must be or contain a head, nn.Embedding or EmbeddingBags, got {type(module).__name__}"
        )
    tables = [table for owner in owners for table in _tables(owner).values()]
    for table in map(_successor, tables):
        if isinstance(table, DTensor) and (table.device_mesh, table.placements) != (mesh, (Shard(0),)):
            raise ValueError(f"a table is already sharded, as {table.placements} on {table.device_mesh}")
    _check_ties(module, owners, set(tables))
    check_same_shapes(tables, mesh.get_group())
    del tables  # So that each whole table is freed as soon as it has been split.
    for owner in owners:
        _shard(owner, mesh)
    return module


def sharded_parameters(model: nn.Module) -> set[Tensor]:
    """All of them, after sharding any module that is tied to a sharded one and was left out."""
    for module in model.modules():
        for parameter in list(module.parameters(recurse=False)):
            if isinstance(table := _successor(parameter), DTensor) and table is not parameter:
                _check_ties(model, _owners(model), {parameter})
                _shard(module, table.device_mesh)
    owners = [module for module in model.modules() if _is_sharded(module)]
    return {table for owner in owners for table in _tables(owner).values()}


def _owners(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, (Head, *_SHARDED_KINDS))]


def _is_sharded(module: nn.Module) -> bool:
    if isinstance(module, Head):
        return module._table_type is ShardedTable
    return isinstance(module, tuple(_SHARDED_KINDS.values()))


def _tables(owner: nn.Module) -> dict[str, Tensor]:
    if "weight" not in owner._parameters:
        raise ValueError(f"{type(owner).__name__}.weight must be a parameter, got a computed tensor")
    return {name: table for name in _TABLES if (table := owner._parameters.get(name)) is not None}


def _successor(table: Tensor) -> Tensor:
    """A parameter cannot become a DTensor in place. It points to its replacement, for its other owners."""
    return getattr(table, "_sharded_as", table)


def _check_ties(model: nn.Module, owners: list[nn.Module], tables: set[Tensor]) -> None:
    for name, module in model.named_modules():
        if module not in owners and tables & set(module.parameters(recurse=False)):
            raise ValueError(
                f"only heads and embeddings can share a sharded table, but {name or 'the model'} is a "
                f"{type(module).__name__}. FullSoftmax.from_linear makes a head of an nn.Linear."
            )


def _refuse_gradient(_: Tensor) -> None:
    raise RuntimeError("this table was sharded through a module tied to this one: call shard_rows on both")


def _shard(owner: Any, mesh: DeviceMesh) -> None:
    fresh = []
    for name, table in _tables(owner).items():
        if not isinstance(_successor(table), DTensor):
            if table.is_meta:
                fresh.append(name)
                shape = (len(held_rows(len(table), mesh)), *table.shape[1:])
                data = from_shard(table.new_empty(shape, device=mesh.device_type), len(table), mesh)
            else:
                data = distribute_tensor(table.detach(), mesh, [Shard(0)])
            vars(table)["_sharded_as"] = nn.Parameter(data, table.requires_grad)
            if table.requires_grad:
                table.register_hook(torch.utils.hooks.unserializable_hook(_refuse_gradient))
        setattr(owner, name, _successor(table))
    if not _is_sharded(owner):
        if isinstance(owner, Head):
            owner._table_type = ShardedTable
        else:
            owner.__class__ = _sharded_class(owner.__class__)
        for child in owner.children():
            child.to(owner.weight.device)
        broadcast_(list(fixed_buffers(owner).values()), mesh.get_group())
    if "weight" in fresh:
        owner._reset_weight()
    if "bias" in fresh:
        owner._reset_bias()


@functools.cache
def _sharded_class(cls: type) -> type:
    """The sharded methods go below those of `cls`, so that a subclass's own `forward` still runs."""
    base, sharded = next(kind for kind in _SHARDED_KINDS.items() if issubclass(cls, kind[0]))

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_sharded, (cls,), module.__getstate__()

    bases = (sharded,) if cls is base else (cls, sharded)
    return type(f"Sharded{cls.__name__}", bases, {"__reduce_ex__": reduce, "__module__": __package__})


def _new_sharded(cls: type) -> Any:
    return object.__new__(_sharded_class(cls))
