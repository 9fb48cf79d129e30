"""Gathers the gradients of a loss over a whole table, a block of examples at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.private import is_transformed
from .._core.registration import Operator, is_traced
from .logits import ALL, INSIDE, Logits, block_size, on_logits, select
from .product import allocate, multiply_into
from .table_scan import TableSums, add_gradients, add_rows, cap_slope, kept_dtype, scan


class Gradients:
    """Those of input, weight, bias and scales, for each of which `needs` has a flag, in the accumulator's dtype.

    For each of `blocks`, call `scan` and then `add`. At the end, call `results`.
    """

    def __init__(self, logits: Logits, needs: Sequence[bool]) -> None:
        needs_input, needs_weight, needs_bias, needs_scales = needs
        dtype, (classes, features) = logits.dtype(), logits.weight.shape
        if not logits.input.is_cpu:  # Once, not for each block. A CPU's kernel does it in its cache.
            logits = logits._replace(weight=logits.weight.to(logits.operands))
        self.logits = logits
        self.input = logits.input.new_zeros(logits.input.shape, dtype=dtype) if needs_input else None
        self.weight = allocate(logits.input, (classes, features), dtype) if needs_weight else None
        self.bias = allocate(logits.input, (classes,), dtype) if needs_bias else None
        self.scales = logits.input.new_zeros(len(logits.input), dtype=dtype) if needs_scales else None
        self._weights_rows, self._keeps = needs_input or needs_scales, needs_weight or needs_bias
        self._workspace: Tensor | None = None
        self._has_table = False

    def blocks(self, counted: Tensor) -> Iterator[tuple[slice | Tensor, Logits]]:
        """Some examples and their logits. Those not `counted` are left out, or on a GPU have a zero input."""
        logits, order = self.logits, None
        if counted.is_cpu and not counted.all():
            order = counted.nonzero()[:, 0]
        count = len(counted if order is None else order)
        blocks = -(-count // self._height())
        for index in range(blocks):
            part = slice(
                -(-count * index // blocks), -(-count * (index + 1) // blocks)
            )  # The first is tallest.
            rows = order[part] if order is not None else part if blocks > 1 else ALL
            block = logits.examples(rows)
            if not counted.is_cpu:  # Counting them would wait for the device.
                block = block._replace(input=block.input.masked_fill(~counted[part, None], 0))
            yield rows, block

    def _height(self) -> int:
        """Each block rereads the table's gradient, so its weights may take about as much memory as that."""
        classes, features = self.logits.weight.shape
        size = self.logits.dtype().itemsize
        budget, per_example = 2**24 if self.logits.input.is_cpu else 2**27, 3 * size * (features + 16)
        if self._keeps:
            budget = max(budget, classes * features * size + 3 * 2**23)
            per_example += classes * kept_dtype(self.logits).itemsize
        return max(budget // per_example, 16)

    def scan(
        self,
        block: Logits,
        ids: Tensor,
        class_weights: Tensor | None,
        wanted: list[str],
        upstream: Tensor | None,
    ) -> TableSums:
        examples, classes, self._kept = len(ids), len(block.weight), None
        if self._keeps:
            if self._workspace is None:  # A GPU's fast products need rows that start on 16 bytes.
                width = classes if block.input.is_cpu else -(-classes // 8) * 8
                self._workspace = allocate(block.input, (examples, width), kept_dtype(block))
            self._kept = self._workspace[:examples, :classes]
        picked, sums, self._weighted_rows, self._factors = scan(
            *block, ids, class_weights, wanted, upstream, weights_rows=self._weights_rows, kept=self._kept
        )
        return TableSums(picked, *sums.unbind(1))

    def add(
        self,
        rows: slice | Tensor,
        block: Logits,
        grad_log_sum: Tensor | None,
        ids: Tensor,
        picked: Tensor,
        grad_picked: Tensor,
    ) -> None:
        """Adds the last scan's weights times `grad_log_sum`, and the picked logits' terms."""
        if block.softcap is not None:
            grad_picked = grad_picked * cap_slope(picked, block.softcap)
        weighted_rows = self._weighted_rows if self._weights_rows else None
        outputs = dict(weighted_rows=weighted_rows, grad_weight=self.weight, grad_bias=self.bias)
        add_gradients(
            *block, self._kept, self._factors, grad_log_sum, ids, grad_picked, add=self._has_table, **outputs
        )
        self._has_table = True
        if weighted_rows is not None:
            self._add_weighted_rows(rows, block, weighted_rows)

    def _add_weighted_rows(self, rows: slice | Tensor, block: Logits, weighted_rows: Tensor) -> None:
        if self.scales is not None:
            add_rows(self.scales, rows, (weighted_rows * block.input).sum(1))
        if self.input is not None:
            add_rows(
                self.input,
                rows,
                weighted_rows if block.scales is None else weighted_rows * block.scales[:, None],
            )

    def add_outer(self, by_example: Tensor, class_weights: Tensor | None) -> None:
        """Adds the gradient by_example[n] * class_weights[c] of every uncapped logit, without a pass."""
        logits = self.logits
        by_class = by_example.new_ones(len(logits.weight)) if class_weights is None else class_weights
        if logits.bias is not None:
            by_class = by_class.masked_fill(logits.bias <= INSIDE, 0)
        row_sum, input_sum = by_example.new_zeros(2, 1, logits.input.shape[1])
        size = block_size(logits.input, logits.input.shape[1])
        if self._weights_rows:
            for weights, rows in zip(by_class.split(size), logits.weight.split(size)):
                multiply_into(row_sum, weights[None], rows, logits.dtype(), add=True)
        for rows, block in self.blocks(by_example != 0):
            values = select(by_example, rows)
            if self._weights_rows:
                self._add_weighted_rows(rows, block, values[:, None] * row_sum)
            values = values if block.scales is None else values * block.scales
            multiply_into(input_sum, values[None], block.input, logits.dtype(), add=True)
        if self.weight is not None and self._has_table:
            self.weight.addcmul_(by_class[:, None], input_sum)
        if self.bias is not None and self._has_table:
            self.bias.addcmul_(by_class, by_example.sum())

    def results(self) -> list[Tensor]:
        """The needed ones."""
        for table in (self.weight, self.bias):
            if table is not None and not self._has_table:
                table.zero_()
        return [grad for grad in (self.input, self.weight, self.bias, self.scales) if grad is not None]


def fake_gradients(logits: Logits, needs: Sequence[bool]) -> list[Tensor]:
    tensors = [tensor for tensor, needed in zip(logits.differentiable(), needs) if needed]
    return [tensor.new_empty(tensor.shape, dtype=logits.dtype()) for tensor in tensors if tensor is not None]


def needed_flags(ctx: Any) -> list[bool]:
    """`needs` for `Gradients`."""
    needs_input, needs_weight, needs_bias, needs_scales, *_ = ctx.needs_input_grad
    return [needs_input, needs_weight, needs_bias, needs_scales]


def returned(ctx: Any, logits: Logits, gradients: Sequence[Tensor]) -> list[Tensor | None]:
    """`Gradients.results` as those of a `Function`: one for each argument, in its dtype."""
    results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    positions = [position for position, needed in enumerate(needed_flags(ctx)) if needed]
    for position, grad in zip(positions, gradients):
        dtype = logits[position].dtype  # type: ignore[union-attr]
        is_plain = grad.dtype == dtype or is_traced(grad)
        results[position] = grad.to(dtype) if is_plain else allocate(grad, grad.shape, dtype).copy_(grad)
    return results


def table_operator(
    schema: str, function: type[torch.autograd.Function], dense: Callable[..., Any], infer: Callable[..., Any]
) -> Operator:
    """Autograd would save every block, so ATen runs `function` too. `dense` holds N x V values."""
    dense, infer = on_logits(dense), on_logits(infer)

    def aten(*args: Any) -> Any:
        if is_transformed():
            return dense(*args)
        return function.apply(*args) if torch.is_grad_enabled() else infer(*args)

    return Operator(schema, function, aten=aten, infer=infer, portable=dense)
