"""`BatchBucketize`: lists of boundaries as a module."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.arrays import as_array
from .._core.checks import check_integer
from .._core.fixed_state import FixedState, State, checksum, fixed_tensor
from ..ops.batch_bucketize import check_feature, check_layout, check_lengths, check_order, find_buckets
from .column_tables import Device
from .quantiles import fit_columns

_NARROW_REALS = (torch.float32, torch.bfloat16, torch.float16)


def _joined(lists: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
    """The lists end to end, in int64 if all are integers and else in float64, and their lengths."""
    dtype = np.float64 if any(part.size and part.dtype.kind == "f" for part in lists) else np.int64
    for position, part in enumerate(lists):
        if part.dtype.kind in "iu" and part.astype(dtype).tolist() != part.tolist():
            raise ValueError(
                f"boundaries[{position}] has integers that float64 cannot hold, and other lists have reals. "
                "Give integers in all lists, or use a second BatchBucketize."
            )
    values = np.concatenate([np.empty(0, dtype), *(part.astype(dtype) for part in lists)])
    return torch.from_numpy(values), torch.tensor(
        [len(part) for part in lists], dtype=torch.int64, device="cpu"
    )


def _seal(state: State) -> int:
    """A checksum that is never 0."""
    return 2**32 | checksum(tensor for name, tensor in state.items() if name != "is_fitted")


def _column_indices(indices: Any, count: int) -> np.ndarray:
    """By default, the first `count` columns."""
    array = np.arange(count) if indices is None else as_array("indices", indices, of="integers")
    if array.ndim != 1:
        raise ValueError(f"indices must have one dimension, got shape {array.shape}")
    if array.size and array.min() < 0:
        raise IndexError(f"indices must not be negative, got {array.min()}")
    return array.astype(np.int64)


class BatchBucketize(FixedState):
    """`batch_bucketize` with fixed boundaries: `(*, C)` features to `(*, F)` int32 buckets.

    Args:
        boundaries: F sorted lists, arrays or tensors, of any lengths.
        indices: the column that each list serves. By default list f serves column f.
        device: where the boundaries are kept. By default, where the given ones are.
        dtype: has no effect. Boundaries are kept in float64 or int64, also when the module is cast.

    Example:
        >>> bucketize = torch_ops.BatchBucketize([[1, 3], [10]])
        >>> bucketize(torch.tensor([[3.0, 10.0], [float("nan"), 11.0]])).tolist()
        [[1, 0], [2, 1]]
    """

    indices: Tensor = fixed_tensor("indices")
    boundaries: Tensor = fixed_tensor("boundaries")
    lengths: Tensor = fixed_tensor("lengths")
    # What `BucketEmbedding` interpolates between, laid out as the boundaries are.
    knots: Tensor = fixed_tensor("knots")
    knot_lengths: Tensor = fixed_tensor("knot_lengths")
    # Bit 0 says whether the boundaries came from data. The bits above it are a checksum of the other tensors,
    # since rounded boundaries look like any others. Checkpoints that have a bool here go without that check.
    is_fitted: Tensor = fixed_tensor("is_fitted")
    _has_fixed_shapes = False

    def __init__(
        self,
        boundaries: Iterable[Any],
        indices: Any = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(boundaries, Iterable):
            raise TypeError(f"boundaries must be a sequence of lists, got {type(boundaries).__name__}")
        given = list(boundaries)
        if device is None:
            placed = [part.device for part in given if isinstance(part, Tensor) and not part.is_cpu]
            device = placed[0] if placed else torch.get_default_device()
        lists = [as_array(f"boundaries[{position}]", part) for position, part in enumerate(given)]
        for position, part in enumerate(lists):
            if part.ndim != 1:
                raise ValueError(
                    f"boundaries must hold one list per column, but entry {position} has shape {part.shape}"
                )
        columns = _column_indices(indices, len(lists))
        if len(columns) != len(lists):
            raise ValueError(
                f"indices must have one entry for each of {len(lists)} lists, got {len(columns)}"
            )
        self._set_lists(columns, lists, lists, device, is_fitted=False)

    def _set_lists(
        self,
        columns: np.ndarray,
        lists: Sequence[np.ndarray],
        knot_lists: Sequence[np.ndarray],
        device: Device,
        *,
        is_fitted: bool,
    ) -> None:
        state = {"indices": torch.from_numpy(columns)}
        state["boundaries"], state["lengths"] = _joined(lists)
        check_order(state["boundaries"], state["lengths"])
        finite = [np.unique(part[np.isfinite(part)]) for part in knot_lists]
        # A column without values still gets one knot, so that numbers do not share the row of NaN.
        finite = [part if part.size else np.zeros(1, np.int64) for part in finite]
        state["knots"], state["knot_lengths"] = _joined(finite)
        state["is_fitted"] = torch.tensor(_seal(state) << 1 | is_fitted, device="cpu")
        self._hold(state, device)

    @classmethod
    def from_quantiles(
        cls, data: Any, num_buckets: int, indices: Any = None, *, device: Device = None
    ) -> "BatchBucketize":
        """Boundaries that give each column of `data` equally full buckets.

        NaN is skipped and no boundary repeats. A column gets `num_buckets` buckets however often one value
        occurs, or one bucket per distinct value if it has fewer.

        Args:
            data: a tensor or array `(*, C)`, of any size.
            num_buckets: how many each column gets at most.
            indices: the columns to use, by default all.
            device: of the module, by default that of `data`.

        Example:
            >>> mostly_zero = torch.tensor([0.0] * 8 + [1, 2])[:, None]
            >>> torch_ops.BatchBucketize.from_quantiles(mostly_zero, 3).boundaries.tolist()
            [0.0, 1.0]
        """
        check_integer("num_buckets", num_buckets, 1)
        if not isinstance(data, Tensor):
            data = as_array("data", data)
        elif device is None and not data.is_cpu:
            device = data.device
        if data.ndim < 2:
            raise ValueError(f"data must have shape (rows, columns), got {tuple(data.shape)}")
        columns = _column_indices(indices, data.shape[-1])
        if columns.size and columns.max() >= data.shape[-1]:
            raise IndexError(f"indices must be in [0, {data.shape[-1]}), got {columns.max()}")
        fits = fit_columns((as_array("data", data[..., c]).reshape(-1) for c in columns), num_buckets)
        module, lists = cls([], device=device), [boundaries for boundaries, _ in fits]
        knot_lists = [np.concatenate(fit) for fit in fits]
        module._set_lists(columns, lists, knot_lists, module.indices.device, is_fitted=True)
        return module

    @property
    def num_buckets(self) -> Tensor:
        """`(F,)`: how many buckets each list has."""
        return self.lengths + 1

    def forward(self, feature: Tensor) -> Tensor:
        """`(*, C)` features to `(*, F)` int32 buckets."""
        indices, boundaries, lengths = self._lists_for(feature, wants_knots=False)
        checks_order = False  # That was done when they were built or loaded.
        return find_buckets(feature, indices, boundaries, lengths, checks_order)

    def _lists_for(self, feature: Tensor, wants_knots: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Checks `feature`, and gives the indices, boundaries and lengths to search it in."""
        check_feature(feature, None)
        state = self._state_for(feature, "feature")
        name, lengths = ("knots", "knot_lengths") if wants_knots else ("boundaries", "lengths")
        if feature.dtype in _NARROW_REALS:
            name += "_for_float32"
        elif feature.is_mps and state[name].is_cpu:
            raise TypeError("feature must be real beside real boundaries on a device without float64")
        return state["indices"], state[name], state[lengths]

    def _derived_state(self, state: State) -> State:
        """Real boundaries are rounded once, so that a call on float32 features needs no float64."""
        boundaries, knots, most = state["boundaries"], state["knots"], torch.finfo(torch.float32).max
        return {
            "boundaries_for_float32": boundaries.float()
            if boundaries.is_floating_point()
            else boundaries.clone(),
            "knots_for_float32": knots.clamp(-most, most).float()
            if knots.is_floating_point()
            else knots.clone(),
        }

    def extra_repr(self) -> str:
        return f"columns={len(self.indices)}, buckets={len(self.boundaries) + len(self.indices)}"

    def _saved_dtype(self, name: str, saved: Tensor) -> torch.dtype:
        return torch.float64 if name in ("boundaries", "knots") and saved.is_floating_point() else torch.int64

    def _check_state(self, state: State) -> None:
        for values, lengths in (("boundaries", "lengths"), ("knots", "knot_lengths")):
            check_layout(state["indices"], state[values], state[lengths])
            check_lengths(state[lengths], len(state[values]))
            check_order(state[values], state[lengths])
        if state["is_fitted"].dim() or int(state["is_fitted"]) >> 1 not in (0, _seal(state)):
            raise ValueError("its lists do not have the checksum that they were saved with")
