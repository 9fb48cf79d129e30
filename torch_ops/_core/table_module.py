"""The base of every module whose parameters can have sparse gradients."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from . import shards

if TYPE_CHECKING:
    _Base = nn.Module
else:
    _Base = nn.EmbeddingBag


class TableModule(_Base):
    """A module whose own parameters are tables, with sparse gradients if `sparse` is true.

    `DistributedDataParallel` expects a sparse gradient only from an `nn.Embedding` or `nn.EmbeddingBag`,
    hence the base, of which only the name is used. It is the bag because model libraries initialise and
    resize whatever is an `nn.Embedding` in their own way.
    """

    def __init__(self, sparse: bool) -> None:
        nn.Module.__init__(self)
        self.sparse = bool(sparse)


def matching_parts(table: Tensor, by_row: Tensor) -> tuple[Tensor, Tensor]:
    """What this process holds of a table, and of a value per row. FSDP2 resets tables after sharding them."""
    return shards.local(table), shards.share_of(table, by_row) if shards.is_dtensor(table) else by_row
