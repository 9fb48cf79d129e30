"""What the embeddings of numeric and of categorical columns share."""

import torch
from torch import nn

from .._core.checks import FLOATS, check_integer
from .._core.table_module import TableModule

Device = torch.device | str | None


class ColumnTables(TableModule):
    """A table for each column, end to end in `weight`. Column f owns `weight[offsets[f] : offsets[f + 1]]`."""

    def __init__(
        self, rows: int, embedding_dim: int, *, sparse: bool, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__(sparse)
        check_integer("embedding_dim", embedding_dim, 1)
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"dtype must be a floating-point type, got {dtype}")
        self.embedding_dim = int(embedding_dim)
        self.weight = nn.Parameter(torch.empty(rows, embedding_dim, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        """Draws the rows from a normal of standard deviation 0.02."""
        nn.init.normal_(self.weight, std=0.02)
