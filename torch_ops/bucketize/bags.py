"""`EmbeddingBags`: the tables of all categorical columns as one module."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.arrays import as_array
from .._core.checks import check_choice
from ..ops.embedding_bags import MODES, check_bags, check_sparse, sum_bags
from .column_tables import ColumnTables, Device


class EmbeddingBags(ColumnTables):
    """An `nn.EmbeddingBag` for each of F categorical columns, all in one call. See `embedding_bags`.

    The tables lie end to end in `weight`, and start from a normal of standard deviation 0.02. An id of -1 is
    skipped, and an empty bag gives zeros.

    Args:
        num_embeddings: the F tables' sizes.
        embedding_dim: D.
        mode: `"sum"`, or `"mean"`, which divides by the number of ids that are not skipped.
        sparse: give `weight` a sparse gradient, with one sorted entry per touched row.
        device, dtype: of `weight`.

    Example:
        >>> bags = torch_ops.EmbeddingBags([1000, 7], 16)
        >>> bags(torch.tensor([[999, 3], [5, -1]])).shape
        torch.Size([2, 2, 16])
        >>> bags(torch.tensor([10, 11, 12, 3, 5]), lengths=torch.tensor([[3, 1], [1, 0]])).shape
        torch.Size([2, 2, 16])
    """

    def __init__(
        self,
        num_embeddings: Sequence[int],
        embedding_dim: int,
        *,
        mode: str = "sum",
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = as_array("num_embeddings", num_embeddings, of="integers")
        if sizes.ndim != 1 or not len(sizes):
            raise ValueError(f"num_embeddings must list a size for each column, got shape {sizes.shape}")
        for column in np.flatnonzero((sizes < 0) | (sizes > 2**36)):
            raise ValueError(f"num_embeddings must be in [0, 2**36], got {sizes[column]} for column {column}")
        check_choice("mode", mode, MODES)
        offsets = np.append(0, sizes.astype(np.int64).cumsum())
        super().__init__(int(offsets[-1]), embedding_dim, sparse=sparse, device=device, dtype=dtype)
        self.num_embeddings, self.mode = tuple(sizes.tolist()), mode
        self._offsets = torch.from_numpy(offsets)  # It follows from the arguments, so it is no buffer.
        self._follow_weight()
        self.reset_parameters()

    def _follow_weight(self) -> None:
        if not self.weight.is_meta:
            with torch.inference_mode(False):
                self._offsets = self._offsets.to(self.weight.device, copy=True)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._follow_weight()
        return self

    @property
    def offsets(self) -> Tensor:
        """`(F + 1,)`: table f is `weight[offsets[f] : offsets[f + 1]]`."""
        return self._offsets.clone()

    def forward(self, ids: Tensor, lengths: Tensor | None = None, id_weights: Tensor | None = None) -> Tensor:
        """The sum or mean of each bag's rows, as `(*, F, embedding_dim)`.

        Args:
            ids: int64 or int32. Without `lengths` it is `(*, F)`, one id a column. With them it is flat, bag
                after bag in the order of `lengths`.
            lengths: `(*, F)`, the number of ids in each bag.
            id_weights: a factor for each id's row. It has the shape of `ids`, and a gradient.
        """
        weight, offsets = self.weight, self._offsets
        check_bags(ids, lengths, id_weights, weight, len(self.num_embeddings))
        check_sparse(weight, self.sparse)
        if not (weight.is_cpu and offsets.is_cpu):  # FSDP and some loaders move a weight by themselves.
            offsets = offsets.to(weight.device)
        return sum_bags(ids, weight, offsets, lengths, id_weights, self.mode, self.sparse)

    def extra_repr(self) -> str:
        rows, columns = sum(self.num_embeddings), len(self.num_embeddings)
        return (
            f"columns={columns}, rows={rows}, embedding_dim={self.embedding_dim}, mode={self.mode!r}, "
            f"sparse={self.sparse}"
        )
