"""`BucketEmbedding`: learnt vectors for numeric columns."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import FLOATS, check_tensor
from .._core.fixed_state import State
from .._core.resizing import replace_rows
from .._core.table_module import matching_parts
from ..ops.bucket_embedding import bucket_embedding, table_rows
from ..ops.embedding_bags import check_sparse
from .column_tables import ColumnTables, Device
from .module import BatchBucketize


def _lists(state: State, interpolate: bool) -> tuple[Tensor, Tensor]:
    return (state["knots"], state["knot_lengths"]) if interpolate else (state["boundaries"], state["lengths"])


class BucketEmbedding(ColumnTables):
    """A learnt vector for each bucket of each column: `(*, C)` features to `(*, F, embedding_dim)`.

    NaN has a row of its own in each column, which starts at zero. The other rows start from a normal of
    standard deviation 0.02. Features may have any dtype, and the result has that of `weight`.

    Args:
        bucketize: the boundaries. A copy of it becomes the submodule `bucketize`.
        embedding_dim: the length of each vector.
        interpolate: learn a vector for each knot instead, and blend the two around a value. The result is
            then continuous, differentiable in the feature, and flat outside the outer knots. The knots are
            the distinct finite boundaries, and after `from_quantiles` also the least and the greatest value.
        sparse: give `weight` a sparse gradient, with one sorted entry per touched row.
        device, dtype: of `weight`. The boundaries follow the device, and keep their precision.

    Example:
        >>> data = torch.randn(1000, 6)
        >>> embedding = torch_ops.BucketEmbedding(torch_ops.BatchBucketize.from_quantiles(data, 32), 16)
        >>> embedding(data).shape
        torch.Size([1000, 6, 16])
    """

    def __init__(
        self,
        bucketize: BatchBucketize,
        embedding_dim: int,
        *,
        interpolate: bool = False,
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(bucketize, BatchBucketize):
            raise TypeError(f"bucketize must be a BatchBucketize, got {type(bucketize).__name__}")
        if interpolate and not bucketize.is_fitted & 1:
            for position in (bucketize.knot_lengths < 2).nonzero().flatten().tolist():
                raise ValueError(
                    f"interpolate needs two distinct finite boundaries, but list {position} has fewer"
                )
        if device is None and not bucketize.indices.is_cpu:
            device = bucketize.indices.device
        rows = table_rows(*_lists(bucketize.fixed_state(), interpolate), interpolate)
        super().__init__(rows, embedding_dim, sparse=sparse, device=device, dtype=dtype)
        self.interpolate = bool(interpolate)
        self.bucketize = copy.deepcopy(bucketize).to(self.weight.device)
        self.reset_parameters()

    @property
    def offsets(self) -> Tensor:
        """`(F + 1,)`: list f owns `weight[offsets[f] : offsets[f + 1]]`, whose last row is that of NaN."""
        _, lengths = _lists(self.bucketize.fixed_state(), self.interpolate)
        return F.pad((lengths + (1 if self.interpolate else 2)).cumsum(0), (1, 0))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the rows from a normal of standard deviation 0.02, and zeroes those of NaN."""
        super().reset_parameters()
        nan_rows = self.offsets[1:].to(self.weight.device) - 1
        is_nan_row = nan_rows.new_zeros(len(self.weight), dtype=torch.bool).index_fill_(0, nan_rows, True)
        weight, is_nan_row = matching_parts(self.weight, is_nan_row)
        weight.masked_fill_(is_nan_row[:, None], 0)

    def forward(self, feature: Tensor) -> Tensor:
        """`(*, C)` features to `(*, F, embedding_dim)`."""
        weight, interpolate = self.weight, self.interpolate
        indices, boundaries, lengths = self.bucketize._lists_for(feature, interpolate)
        check_tensor("weight", weight, FLOATS, feature)
        check_sparse(weight, self.sparse)
        if feature.requires_grad and not interpolate:
            feature = feature.detach()
        return bucket_embedding(feature, indices, boundaries, lengths, weight, interpolate, self.sparse)

    def extra_repr(self) -> str:
        return f"embedding_dim={self.embedding_dim}, interpolate={self.interpolate}, sparse={self.sparse}"

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Makes room for the table of the saved boundaries."""
        state = self.bucketize._state_after_loading(state_dict, prefix + "bucketize.")
        shape = (table_rows(*_lists(state, self.interpolate), self.interpolate), self.embedding_dim)
        if shape != self.weight.shape:
            saved = getattr(state_dict.get(prefix + "weight"), "shape", None)
            if saved != shape:
                raise ValueError(f"the saved boundaries need a saved weight of shape {shape}, got {saved}")
            replace_rows(self.weight, self.weight.new_empty(shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
