"""An exact index: `topk_logits` on a frozen table, which reads most rows as one byte a value.

Each row, less the table's centre and over its columns' scales, is stored as w = step * (codes + rounding), and
each query likewise as q = its step * its codes + error. By Cauchy-Schwarz,

    q . w <= step * (its step * its codes . codes + |q| |rounding| + |error| |codes|)

Only a row whose bound is above the k-th best logit so far is scored in full.
"""

import threading
import weakref
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._build.backends import uses_kernels
from .._core.checks import FLOATS, check_input_dtype, check_integer, check_shape, check_tensor
from .._core.private import is_transformed, version_of
from .._core.registration import Kernel
from .logits import SCHEMA, Logits, on_logits
from .product import allocate
from .topk_logits import fake_top, top_classes

_PANEL = 64  # Rows that are stored together. `csrc/common/topk.h` has the layout.


class TopKIndex(nn.Module):
    """Finds the k rows of a table with the largest `query . vector + bias`, exactly.

    It gives what `topk_logits` gives, for any data, and several times faster on a float32 table on the CPU. It
    holds a frozen copy of the table, and codes that take at most 0.3 times as much again. The codes are not
    saved, and are made anew after a load, a move or a copy. Many threads may search at once.

    Args:
        vectors: (V, D), such as `head.index_vectors()`.
        bias: (V,), added to each row's logit.

    Shape:
        A call `index(query, k, *, exclude=None)` takes (*, D), and gives logits and classes, (*, k) each.

    Example:
        >>> index = torch_ops.TopKIndex(torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]))
        >>> index(torch.tensor([2.0, 1.0]), 2)
        (tensor([3., 2.]), tensor([2, 0]))
    """

    vectors: Tensor
    bias: Tensor | None

    def __init__(self, vectors: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        check_tensor("vectors", vectors, FLOATS)
        if vectors.dim() != 2:
            raise ValueError(f"vectors must have shape (rows, features), got {tuple(vectors.shape)}")
        if bias is not None:
            check_tensor("bias", bias, (vectors.dtype,), vectors)
            check_shape("bias", bias, vectors.shape[:1], (len(vectors), 1))
        # Parameters, since DistributedDataParallel would broadcast buffers at every step.
        self.vectors = _frozen(vectors)
        self.register_parameter("bias", None if bias is None else _frozen(bias.flatten()))
        _current_codes(self.vectors)

    def forward(self, query: Tensor, k: int, *, exclude: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The best logits and their classes, best first. See `topk_logits`.

        Args:
            query: (*, D).
            k: how many classes to give.
            exclude: classes to leave out, padded with -1: (E,), or (*, E) with leading dimensions that broadcast.
        """
        check_tensor("query", query, FLOATS, self.vectors)
        check_input_dtype("query", query, self.vectors)
        if not query.dim() or query.shape[-1] != self.vectors.shape[1]:
            raise ValueError(f"query must have shape (*, {self.vectors.shape[1]}), got {tuple(query.shape)}")
        check_integer("k", k, 0)
        logits = Logits.of(query, self.vectors, self.bias, exclude=exclude).detached()
        values, classes = _scan(logits, k) if is_transformed() else _topk_index(*logits, k)
        return values.view(*query.shape[:-1], k), classes.view(*query.shape[:-1], k)

    def extra_repr(self) -> str:
        return f"num_classes={len(self.vectors)}, in_features={self.vectors.shape[1]}, bias={self.bias is not None}"


def _frozen(tensor: Tensor) -> nn.Parameter:
    with torch.inference_mode(False):  # An inference tensor would not count its writes.
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        return nn.Parameter(copy, requires_grad=False)


class Codes(NamedTuple):
    codes: Tensor  # (panels, words, _PANEL) int32: four codes each, with 128 added
    bounds: Tensor  # (3, panels * _PANEL) bfloat16: each row's step, |rounding| and |codes|
    centre: Tensor  # (D,)
    column_scales: Tensor  # (D,), powers of two


def encode(vectors: Tensor) -> Codes:
    rows, features = vectors.shape
    panels, words = -(-rows // _PANEL), -(-features // 4)
    sample = vectors[:: rows // 1023 | 1].nan_to_num(0, 0, 0)
    centre = sample.median(0).values
    # For queries that are spread evenly, the bound is tightest if the two sides share a column's spread equally.
    spreads = (sample - centre).abs_().median(0).values.clamp(max=1e30)
    spreads = spreads.clamp(min=(spreads.median() * 2**-10).clamp(min=1e-30))
    column_scales = ((spreads / spreads.median()).log2() / 2).round().clamp(-20, 20).exp2()
    codes = allocate(vectors, (panels, words, _PANEL), torch.int32)
    bounds = vectors.new_empty(3, panels * _PANEL, dtype=torch.bfloat16)
    size = -(-(2**18) // (features * _PANEL)) * _PANEL
    for first in range(0, rows, size):
        block = (vectors[first : first + size] - centre).div_(column_scales)
        if features % 4 or len(block) % _PANEL:
            block = F.pad(block, (0, -features % 4, 0, -len(block) % _PANEL))
        steps = _rounded_up(block.abs().amax(1).div_(127).clamp_(min=1e-30))
        whole = block.div_(steps[:, None]).round()
        # The small terms cover the rounding of `block`. A row that is not finite gets NaN, and is always scored.
        lengths = whole.norm(dim=1)
        roundings = block.sub_(whole).norm(dim=1) + 2**-20 * lengths
        bounds[:, first : first + size] = torch.stack([steps, _rounded_up(roundings), _rounded_up(lengths)])
        packed = whole.add_(128).nan_to_num_().to(torch.uint8).view(torch.int32)
        codes[first // _PANEL : (first + size) // _PANEL] = packed.view(-1, _PANEL, words).mT
    return Codes(codes, bounds, centre, column_scales)


def _rounded_up(values: Tensor) -> Tensor:
    return (values * (1 + 2**-7)).bfloat16()


# By the table's storage, so that they follow whatever replaces or writes it, and serve compiled programs too.
_KNOWN_CODES: "weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[tuple, Codes]]" = (
    weakref.WeakKeyDictionary()
)
_LOCK = threading.Lock()


def _current_codes(vectors: Tensor) -> Codes | None:
    """None where they would not help, or would not fit."""
    rows, features = vectors.shape
    if (
        not (vectors.is_cpu and vectors.dtype == torch.float32 and uses_kernels(vectors))
        or vectors.is_inference()
    ):
        return None
    code_bytes = -(-rows // _PANEL) * _PANEL * (-(-features // 4) * 4 + 6) + 8 * features
    if not 0 < code_bytes <= 0.3 * vectors.nbytes or features > 2**16:  # Past that, the sums could overflow.
        return None
    storage = vectors.untyped_storage()
    stamp = (version_of(vectors), vectors.storage_offset(), vectors.shape, vectors.stride())
    with _LOCK:
        if storage not in _KNOWN_CODES or _KNOWN_CODES[storage][0] != stamp:
            _KNOWN_CODES.pop(storage, None)
            _KNOWN_CODES[storage] = stamp, encode(vectors.detach())
        return _KNOWN_CODES[storage][1]


def _scan(logits: Logits, k: int, *_: Tensor) -> tuple[Tensor, Tensor]:
    values, classes, _log_sums = top_classes(logits, k)
    return values, classes


def _search(logits: Logits, k: int) -> tuple[Tensor, Tensor]:
    is_plain = (
        logits.operands == torch.float32
        and logits.scales is None
        and not (logits.softcap or logits.unit_rows)
    )
    codes = _current_codes(logits.weight) if is_plain else None
    return _scan(logits, k) if codes is None else _search_codes(*logits, k, *codes)


_fake = on_logits(lambda logits, k, *_: fake_top(logits.input, logits.weight, k))
_search_codes = Kernel(
    f"_search_codes({SCHEMA}, SymInt k, Tensor codes, Tensor bounds, Tensor centre, Tensor column_scales)"
    " -> (Tensor, Tensor)",
    fake=_fake,
    aten=on_logits(_scan),
)
_topk_index = Kernel(
    f"_topk_index({SCHEMA}, SymInt k) -> (Tensor, Tensor)",
    fake=_fake,
    aten=on_logits(_search),
    portable=on_logits(_scan),
)
