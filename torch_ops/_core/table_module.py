"""The base of every module whose parameters can have sparse gradients."""

from torch import Tensor, nn

from . import shards


class TableModule(nn.Module):
    """A module whose own parameters are tables, with sparse gradients if `sparse` is true."""

    def __init__(self, sparse: bool) -> None:
        super().__init__()
        self.sparse = bool(sparse)


def matching_parts(table: Tensor, by_row: Tensor) -> tuple[Tensor, Tensor]:
    """What this process holds of a table, and of a value per row. FSDP2 resets tables after sharding them."""
    return shards.local(table), shards.share_of(table, by_row) if shards.is_dtensor(table) else by_row
