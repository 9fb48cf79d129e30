"""Hands the standard GRU on a GPU to cuDNN, and supplies the second derivative that cuDNN lacks."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._build import backends
from .._core.private import is_transformed
from .._core.registration import backward_through, is_traced, needs_aten_backward
from .variants import STANDARD

if TYPE_CHECKING:
    from .layers import GRU


def _is_available(input: Tensor) -> bool:
    return input.is_cuda and not is_traced(input) and torch.backends.cudnn.is_acceptable(input)


def serves(input: Tensor) -> bool:
    return _is_available(input) and backends.mode != "aten" and not is_transformed() and input.numel() > 0


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes the results of cuDNN on. A backward pass that it cannot serve goes through `again`."""

    @staticmethod
    def forward(ctx: Any, again: Any, output: Tensor, h_n: Tensor, *args: Tensor) -> tuple[Tensor, Tensor]:
        ctx.again = again
        ctx.save_for_backward(*args)
        ctx.set_materialize_grads(False)
        return output.detach(), h_n.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[3:]
        if needs_aten_backward():
            return None, None, None, *backward_through(ctx.again, ctx.saved_tensors, needs, grads)
        return None, *grads, *(None for _ in needs)


def run(
    module: "GRU",
    input: Tensor,
    hx: Tensor | None,
    weights: list[Tensor],
    dropout: float,
    batch_sizes: Tensor | None,
) -> tuple[Tensor, Tensor]:
    module._update_flat_weights()
    if hx is None:
        hx = input.new_zeros(len(module._all_weights), input.shape[1], module.hidden_size)
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (input, hx, *weights))
    # cuDNN has a backward pass only in its training mode, which without dropout is the same function.
    options = (
        weights,
        module.bias,
        module.num_layers,
        dropout,
        needs_grad or dropout > 0,
        module.bidirectional,
    )
    if batch_sizes is None:
        output, h_n = torch.gru(input, hx, *options, False)
    else:
        output, h_n = torch.gru(input, batch_sizes, hx, *options)
    if not needs_grad or dropout:  # A second run could not repeat cuDNN's dropout masks.
        return output, h_n

    def again(input: Tensor, hx: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
        return module._run_layers(input, hx, weights, 0.0, None, batch_sizes, None, STANDARD)

    return _TwiceDifferentiable.apply(again, output, h_n, input, hx, *weights)
