"""Hands the standard GRU on a GPU to cuDNN, and supplies the second derivative that cuDNN lacks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._build import backends
from .._core import private
from .._core.registration import backward_through, is_traced, needs_aten_backward

# Up to this hidden size the library's kernel keeps the weights on chip, and skips the padding by itself.
_WIDEST_ON_CHIP = 128


def _is_available(input: Tensor) -> bool:
    if not input.is_cuda or is_traced(input):
        return False
    if input.dtype != torch.bfloat16:
        return torch.backends.cudnn.is_acceptable(input)
    # That function knows no bfloat16. These are the conditions under which torch.gru gives it to cuDNN.
    version = torch.backends.cudnn.version() or 0
    is_recent = version >= 91300 and torch.cuda.get_device_capability(input.device) >= (8, 0)
    return torch.backends.cudnn.enabled and is_recent and not torch.version.hip


def serves(input: Tensor) -> bool:
    return (
        _is_available(input)
        and backends.mode != "aten"
        and not (private.is_transformed() or torch.jit.is_tracing())
        and input.numel() > 0
    )


def repays_packing(input: Tensor, size: int) -> bool:
    """Whether a batch with `lengths` should go there too. Packing copies ids, which a CUDA graph cannot."""
    return size > _WIDEST_ON_CHIP and not (input.is_cuda and torch.cuda.is_current_stream_capturing())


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
        _again, _output, _h_n, *needs = ctx.needs_input_grad
        if needs_aten_backward():
            return None, None, None, *backward_through(ctx.again, ctx.saved_tensors, needs, grads)
        return None, *grads, *(None for _ in needs)


def run(
    layer: nn.RNNBase,
    input: Tensor,
    hx: Tensor,
    batch_sizes: Tensor | None,
    weights: list[Tensor],
    dropout: float,
    again: Callable[..., tuple[Tensor, Tensor]],
) -> tuple[Tensor, Tensor]:
    """All layers, on a time-major or packed input. `again(input, hx, *weights)` computes the same."""
    private.refresh_flat_weights(layer)
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (input, hx, *weights))
    options: dict[str, Any] = dict(
        hx=hx.contiguous(),  # cuDNN refuses a learnt state that is expanded.
        params=weights,
        has_biases=layer.bias,
        num_layers=layer.num_layers,
        dropout=dropout,
        # cuDNN has a backward pass only in its training mode, which without dropout is the same function.
        train=needs_grad or dropout > 0,
        bidirectional=layer.bidirectional,
    )
    if batch_sizes is None:
        output, h_n = torch.gru(input, batch_first=False, **options)
    else:
        output, h_n = torch.gru(input, batch_sizes, **options)
    if not needs_grad or dropout:  # A second run could not repeat cuDNN's dropout masks.
        return output, h_n
    return _TwiceDifferentiable.apply(again, output, h_n, input, hx, *weights)
