"""Gives each parameter's gradient memory of its own.

Autograd hands the same memory to two embeddings whose outputs were added, or to two parameters whose views
were. Whatever then scales gradients in place, as `GradScaler` and clipping do, would scale it twice.
"""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._core.private import sparse_values

# Since the last step of any optimizer: the address of each gradient, and the id of its parameter.
claims_of_backward: dict[int, int] = {}


def unshare_gradient(param: Tensor, claims: dict[int, int] = claims_of_backward) -> None:
    """Copies the gradient if another parameter has claimed its memory, and else claims that."""
    if type(grad := param.grad) is not Tensor or is_compiling():
        return
    if grad.is_sparse:
        address = sparse_values(grad).untyped_storage().data_ptr()
    else:  # Dense gradients may be parts of one storage on purpose, as in DDP's buckets.
        address = grad.data_ptr() if grad.layout is torch.strided else 0
    if address and claims.setdefault(address, id(param)) != id(param):
        param.grad = grad.clone()
