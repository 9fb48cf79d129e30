"""`BatchBucketize`: lists of boundaries as a module."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._core.checks import check_integer, check_tensor
from .quantiles import fit_columns
from .search import NUMBERS, check_feature, check_layout, check_lengths, check_order, find_buckets

Device = torch.device | str | None


def _as_array(name: str, values: Any) -> np.ndarray:
    """Real or integer values, none of them rounded."""
    if isinstance(values, Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    elif isinstance(values, np.ma.MaskedArray):
        values = np.where(values.mask, np.nan, values.data)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, got {type(values).__name__} of {array.dtype}")
    if array.dtype == np.uint64 and array.size and array.max() >= 2**63:
        raise ValueError(f"{name} must fit in int64, got {array.max()}")
    return array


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


def _column_indices(indices: Any, count: int) -> np.ndarray:
    """By default, the first `count` columns."""
    array = np.arange(count) if indices is None else _as_array("indices", indices)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, got {array.dtype}")
    if array.ndim != 1:
        raise ValueError(f"indices must have one dimension, got shape {array.shape}")
    if array.size and array.min() < 0:
        raise IndexError(f"indices must not be negative, got {array.min()}")
    return array.astype(np.int64)


class BatchBucketize(nn.Module):
    """`batch_bucketize` with fixed boundaries: `(*, C)` features to `(*, F)` int32 buckets.

    Args:
        boundaries: F sorted lists, arrays or tensors, of any lengths.
        indices: the column that each list serves. By default list f serves column f.
        dtype: has no effect. Boundaries are kept in float64 or int64, also when the module is cast.
    """

    indices: Tensor
    boundaries: Tensor
    lengths: Tensor
    knots: Tensor  # What `BucketEmbedding` interpolates between, laid out as the boundaries are.
    knot_lengths: Tensor
    is_fitted: Tensor  # whether the boundaries came from data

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
        lists = [_as_array(f"boundaries[{position}]", part) for position, part in enumerate(given)]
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
        values, lengths = _joined(lists)
        check_order(values, lengths)
        self.register_buffer("indices", torch.from_numpy(columns).to(device))
        self.register_buffer("boundaries", values.to(device))
        self.register_buffer("lengths", lengths.to(device))
        self._set_knots(lists, is_fitted=False)

    def _set_knots(self, lists: Sequence[np.ndarray], is_fitted: bool) -> None:
        finite = [np.unique(part[np.isfinite(part)]) for part in lists]
        # A column without values still gets one knot, so that numbers do not share the row of NaN.
        knots, lengths = _joined([part if part.size else np.zeros(1, np.int64) for part in finite])
        self.register_buffer("knots", knots.to(self.indices.device))
        self.register_buffer("knot_lengths", lengths.to(self.indices.device))
        self.register_buffer("is_fitted", torch.tensor(is_fitted, device=self.indices.device))

    @classmethod
    def from_quantiles(
        cls, data: Any, num_buckets: int, indices: Any = None, *, device: Device = None
    ) -> "BatchBucketize":
        """Boundaries that give each column of `data`, a tensor or array `(*, C)`, equally full buckets.

        NaN is skipped and no boundary repeats. A column gets `num_buckets` buckets however often one value
        occurs, or one bucket per distinct value if it has fewer.
        """
        check_integer("num_buckets", num_buckets, 1)
        if not isinstance(data, Tensor):
            data = _as_array("data", data)
        elif device is None and not data.is_cpu:
            device = data.device
        if data.ndim < 2:
            raise ValueError(f"data must have shape (rows, columns), got {tuple(data.shape)}")
        columns = _column_indices(indices, data.shape[-1])
        if columns.size and columns.max() >= data.shape[-1]:
            raise IndexError(f"indices must be in [0, {data.shape[-1]}), got {columns.max()}")
        fits = fit_columns((_as_array("data", data[..., c]).reshape(-1) for c in columns), num_buckets)
        module = cls([boundaries for boundaries, _ in fits], columns, device=device)
        module._set_knots([np.concatenate(fit) for fit in fits], is_fitted=True)
        return module

    @property
    def num_buckets(self) -> Tensor:
        """`(F,)`: how many buckets each list has."""
        return self.lengths + 1

    def forward(self, feature: Tensor) -> Tensor:
        state: Mapping[str, Any] = self._buffers  # Module.__getattr__ would take a tenth of a small call.
        check_feature(feature, state["boundaries"])
        return find_buckets(feature, state["indices"], state["boundaries"], state["lengths"], False)

    def reset_parameters(self) -> None:
        """Does nothing: boundaries are not learnt."""

    def extra_repr(self) -> str:
        return f"columns={len(self.indices)}, buckets={len(self.boundaries) + len(self.indices)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "BatchBucketize":
        # Casts leave integers alone, so reals pass through as their bits.
        def keeping_precision(tensor: Tensor) -> Tensor:
            is_real = tensor.dtype == torch.float64
            return fn(tensor.view(torch.int64)).view(torch.float64) if is_real else fn(tensor)

        return super()._apply(keeping_precision, recurse)

    def checked_state(self, state_dict: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
        """The buffers as they would be after loading `state_dict`. Raises if they do not fit together."""
        state = {name: state_dict.get(prefix + name, buffer) for name, buffer in self._buffers.items()}
        for name, tensor in state.items():
            check_tensor(prefix + name, tensor, (*NUMBERS, torch.bool))
        if any(tensor.is_meta for tensor in state.values()):
            return state
        state = {name: tensor.cpu() for name, tensor in state.items()}
        for values, lengths in (("boundaries", "lengths"), ("knots", "knot_lengths")):
            check_layout(state["indices"], state[values], state[lengths])
            check_lengths(state[lengths], len(state[values]))
            check_order(state[values], state[lengths])
        return state

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Makes room for lists of other lengths and types."""
        for name, saved in self.checked_state(state_dict, prefix).items():
            buffer, dtype = getattr(self, name), torch.float64 if saved.is_floating_point() else torch.int64
            if name != "is_fitted" and (buffer.shape != saved.shape or buffer.dtype != dtype):
                setattr(self, name, buffer.new_empty(saved.shape, dtype=dtype))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
