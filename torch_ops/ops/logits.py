"""The N x V logits of a table, described without being held. Every pass over a whole table starts here.

On a CPU, a kernel makes them a tile at a time. Elsewhere, and on ATen, `chunks` makes them a block at a time.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import export
from .._core.checks import accumulator_dtype
from .._core.ids import checked_ids
from .._core.private import is_transformed
from .._core.registration import Kernel
from .conventions import as_rows, checked_id_rows
from .product import operand_dtype, product

# A class with this bias is outside the model. It is finite, so that derivatives are never NaN.
OUTSIDE = -1e30
INSIDE = -1e29  # Only a logit above this counts.
ALL = slice(None)  # As the rows to `select`, it costs nothing.

# The first arguments of every operator on `Logits`. `csrc/ops/logits.h` takes them apart.
SCHEMA = (
    "Tensor input, Tensor weight, Tensor? bias, Tensor? scales, Tensor? exclude, Tensor? exclude_rows,"
    " float? softcap, bool unit_rows, ScalarType operands"
)


class Logits(NamedTuple):
    """z[n, c] = scales[n] * input[n] . weight[c] + bias[c], and then softcap * tanh(z / softcap)."""

    input: Tensor  # (N, D)
    weight: Tensor  # (V, D)
    bias: Tensor | None  # (V,), in the accumulator's dtype
    scales: Tensor | None  # (N,), in the accumulator's dtype
    exclude: Tensor | None  # (R, E), each row sorted, with -1 for none
    exclude_rows: Tensor | None  # (N,): each example's row of `exclude`
    softcap: float | None
    unit_rows: bool  # whether the weight's rows are first scaled to unit length
    operands: torch.dtype  # what input and weight are rounded to

    @staticmethod
    def of(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *,
        scales: Tensor | float | None = None,
        softcap: float | None = None,
        unit_rows: bool = False,
        exclude: Tensor | None = None,
    ) -> "Logits":
        """`input` is (*, D), `scales` broadcasts to (*), and `exclude` to (*, E). Only that one is checked."""
        operands, dtype = operand_dtype(input, weight), accumulator_dtype(weight.dtype)
        examples, exclude_rows = input.shape[:-1], None
        if bias is not None:
            bias = bias.flatten().to(dtype)
        if isinstance(scales, Tensor):
            scales = scales.to(input.device, dtype).expand(examples).flatten()
        elif scales is not None:
            scales = input.new_full(examples, scales, dtype=dtype).flatten()
        if exclude is not None:
            exclude = checked_id_rows("exclude", exclude, input)
            if not export.is_standalone():  # There an id out of range excludes nothing.
                exclude = checked_ids(exclude, weight.shape[0], -1, "exclude").sort().values
            rows = torch.arange(as_rows(exclude).shape[0], device=input.device)
            exclude_rows = rows.view(exclude.shape[:-1]).expand(examples).flatten()
            exclude = as_rows(exclude)
        cap = None if softcap is None else float(softcap)
        logits = Logits(as_rows(input), weight, bias, scales, exclude, exclude_rows, cap, unit_rows, operands)
        if unit_rows and logits.needs_gradient():
            weight = weight.to(dtype)
            return logits._replace(weight=weight * inverse_lengths(weight)[:, None], unit_rows=False)
        return logits

    def dtype(self) -> torch.dtype:
        """Of the logits."""
        return accumulator_dtype(self.operands)

    def differentiable(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """The fields that can have a gradient, which come first."""
        return self.input, self.weight, self.bias, self.scales

    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for t in self.differentiable()
        )

    def detached(self) -> "Logits":
        if not (self.needs_gradient() or is_transformed()):
            return self
        input, weight, bias, scales = self.differentiable()
        return self._replace(
            input=input.detach(),
            weight=weight.detach(),
            bias=None if bias is None else bias.detach(),
            scales=None if scales is None else scales.detach(),
        )

    def examples(self, rows: slice | Tensor) -> "Logits":
        """Those of some examples."""
        if rows is ALL:
            return self
        return self._replace(
            input=select(self.input, rows),
            scales=None if self.scales is None else select(self.scales, rows),
            exclude_rows=None if self.exclude_rows is None else select(self.exclude_rows, rows),
        )

    def excluded(self) -> Tensor | None:
        """`exclude` as (N, E)."""
        return None if self.exclude is None else self.exclude[self.exclude_rows]

    def products(self, classes: slice) -> Tensor:
        """(N, classes): the first step of the logits, which `finished` completes."""
        rows = self.weight[classes].to(self.operands)
        products = product(self.input.to(self.operands), rows.T, self.operands)
        return products * inverse_lengths(rows.to(products.dtype)) if self.unit_rows else products

    def finished(self, products: Tensor, classes: slice) -> Tensor:
        """The logits, before any is excluded. `products` may be overwritten."""
        logits = products if self.scales is None else products * self.scales[:, None]
        if self.bias is not None:
            logits = logits + self.bias[classes] if is_transformed() else logits.add_(self.bias[classes])
        if self.softcap is None:
            return logits
        capped = (logits / self.softcap).tanh() * self.softcap
        return capped if self.bias is None else torch.where(self.bias[classes] > INSIDE, capped, logits)

    def class_slices(self) -> list[slice]:
        """The classes in parts whose logits, and rows, make about one block. There is at least one part."""
        examples, features = self.input.shape
        size = (
            2**16
            if export.is_standalone()
            else max(block_size(self.input, max(examples, features)) // 64, 1) * 64
        )
        return [slice(first, first + size) for first in range(0, max(self.weight.shape[0], 1), size)]

    def chunks(self) -> Iterator[tuple[int, Tensor]]:
        """The first class of each part, and its finished logits."""
        for classes in self.class_slices():
            yield classes.start, self.finished(self.products(classes), classes)


def select(tensor: Tensor, rows: slice | Tensor) -> Tensor:
    if rows is ALL:
        return tensor
    return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)


def inverse_lengths(rows: Tensor) -> Tensor:
    # The floor goes inside the root, so that a zero row has finite derivatives of every order.
    return rows.square().sum(-1).clamp(min=1e-24).rsqrt()


def block_size(like: Tensor, across: int) -> int:
    """How many rows of `across` values to work on at once: about a cache on a CPU, and more on a GPU."""
    return max((2**20 if like.is_cpu else 2**24) // max(across, 1), 1)


def without_classes(logits: Tensor, ids: Tensor | None, first: int = 0, fill: float = -torch.inf) -> Tensor:
    """`logits` of the classes from `first` on, lowered to `fill` at `ids` (1 or N, E) that lie among them."""
    if ids is None or not logits.shape[1]:
        return logits
    columns, is_here = _columns(logits, ids.expand(logits.shape[0], -1), first)
    ceilings = torch.where(is_here, logits.new_full((), fill), torch.inf)
    return logits.scatter_reduce(1, columns, ceilings, "amin")


def at_classes(logits: Tensor, ids: Tensor, first: int = 0) -> Tensor:
    """`logits` of the classes from `first` on, at `ids` (N, K), and 0 for ids that lie elsewhere."""
    if not logits.shape[1]:
        return logits.new_zeros(ids.shape)
    columns, is_here = _columns(logits, ids, first)
    return torch.where(is_here, logits.gather(1, columns), 0)


def _columns(logits: Tensor, ids: Tensor, first: int) -> tuple[Tensor, Tensor]:
    columns = (ids - first).clamp(0, logits.shape[1] - 1)
    return columns, columns == ids - first


def taken_apart(args: Sequence[Any]) -> tuple[Logits, Sequence[Any]]:
    """An operator's arguments as its `Logits` and the others."""
    count = len(Logits._fields)
    return Logits(*args[:count]), args[count:]


def on_logits(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `function(logits, ...)` take an operator's flat arguments."""

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        logits, others = taken_apart(args)
        return function(logits, *others)

    return run


def by_examples(function: Callable[..., Any], logits: Logits, *per_example: Tensor | None) -> Any:
    """`function(logits, *per_example)` on few enough examples at a time that `chunks` stays wide."""
    size = block_size(logits.input, 1024 if logits.input.is_cpu else 4096)
    if export.is_standalone() or logits.input.shape[0] <= size:
        return function(logits, *per_example)
    results = [
        function(logits.examples(rows), *(None if tensor is None else tensor[rows] for tensor in per_example))
        for rows in (slice(first, first + size) for first in range(0, logits.input.shape[0], size))
    ]
    return torch.cat(results) if isinstance(results[0], Tensor) else tuple(map(torch.cat, zip(*results)))


def dense_logits(logits: Logits) -> Tensor:
    """(N, V), before any is excluded, and differentiable to any order."""
    return logits.finished(logits.products(ALL), ALL)


def _aten_all_logits(logits: Logits) -> Tensor:
    return without_classes(dense_logits(logits), logits.excluded())


_all_logits = Kernel(
    f"_all_logits({SCHEMA}) -> Tensor",
    fake=on_logits(lambda z: z.input.new_empty(z.input.shape[0], z.weight.shape[0], dtype=z.dtype())),
    aten=on_logits(_aten_all_logits),
    portable=on_logits(_aten_all_logits),
)


def all_logits(logits: Logits) -> Tensor:
    """(N, V), differentiable, with -inf for the excluded classes."""
    if logits.needs_gradient() or is_transformed():
        return _aten_all_logits(logits)
    return _all_logits(*logits)
