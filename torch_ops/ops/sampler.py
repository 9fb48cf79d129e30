"""Draws from a sampler's table, and their log-probabilities. `sampling/tables.py` describes the tables.

`distribution` is "uniform", "log_uniform" or "unigram". The ATen versions make the kernels' draws without
float64, which some devices lack: where float32 could not tell neighbouring classes apart, they use int64.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from .._core.ids import checked_ids, may_look, require
from .._core.private import is_transformed
from .._core.randomness import random_bits, top_bits
from .._core.registration import Kernel
from .._core.small_arrays import Array, as_float32, as_int64, as_small_arrays, as_tensor, beside, library_of

BLOCK = 64  # classes to a row of a block table
_BITS = np.int64(1) << np.arange(BLOCK)
_POINT = 62  # A fraction f is held as the integer f * 2**62.
_DIGIT = 12  # bits of a fraction that one table of powers serves


def never_drawn(target: int) -> ValueError:
    return ValueError(
        f"target holds class {target}, which the sampler never draws, so it cannot be learnt. "
        "Add 1 to the counts, or ignore that target (ignore_index)."
    )


def _random_fractions(seed: Array, positions: Array) -> Array:
    return top_bits(random_bits(seed, positions), 53) << _POINT - 53


def _fraction_of(fraction: Array, whole: Array | int) -> Array:
    """The product with a number below 2**62, rounded down by at most 3."""
    high, low = fraction >> 31, fraction & 2**31 - 1
    whole_high, whole_low = whole >> 31, whole & 2**31 - 1
    return high * whole_high + (high * whole_low + low * whole_high >> 31)


def _significand_and_exponent(bits: Array) -> tuple[Array, Array]:
    """The magnitude of the float64 with these bits is `significand * 2**exponent`."""
    return bits & 2**52 - 1 | 2**52, (bits >> 52 & 2047) - 1075


def _magnitudes(bits: Array) -> Tensor:
    significand, exponent = _significand_and_exponent(bits)
    return as_tensor(as_float32(significand) * 2.0**-52) * as_tensor(as_float32(exponent + 52)).exp2()


@functools.lru_cache(8)
def _powers(base: int, shift: int) -> tuple[np.ndarray, np.ndarray]:
    """For each first digit d of a fraction `base**d << shift`, and for each second one `base**d - 1`."""
    logs = np.arange(2**_DIGIT) * 2.0**-_DIGIT * math.log(base)
    first, second = np.exp(logs) * 2.0**shift, np.expm1(logs * 2.0**-_DIGIT) * 2.0**_POINT
    return first.astype(np.int64), second.astype(np.int64)


def _propose(distribution: str, classes: int, fraction: Array) -> Array:
    """`floor(fraction * V)`, or for the log-uniform distribution `floor((V + 1)**fraction) - 1`."""
    shift = _POINT - (classes + 1).bit_length()
    if distribution != "log_uniform":
        return _fraction_of(fraction, classes << shift) >> shift
    library, rest_bits = library_of(fraction), _POINT - 2 * _DIGIT
    first, second = (beside(fraction, table) for table in _powers(classes + 1, shift))
    power, growth = first[fraction >> rest_bits + _DIGIT], second[fraction >> rest_bits & 2**_DIGIT - 1]
    rest = library.expm1(as_float32(fraction & 2**rest_bits - 1) * (math.log1p(classes) * 2.0**-_POINT))
    growth = growth + as_int64(rest * (as_float32(growth) + 2.0**_POINT))
    ids = (power + _fraction_of(growth, power) >> shift) - 1
    return library.where(ids < classes, ids, classes - 1)


def _is_allowed(table: Array, ids: Array) -> Array:
    bits = beside(ids, _BITS)  # ONNX cannot shift a signed tensor by another.
    return table[:, 0][ids >> 6] & bits[ids & BLOCK - 1] != 0


def _weights(table: Array, distribution: str, ids: Array) -> Tensor:
    weights = as_float32(_is_allowed(table, ids))
    if distribution == "log_uniform":
        weights = weights * library_of(ids).log1p(1 / as_float32(ids + 1))
    return as_tensor(weights)


def _draw_allowed(table: Tensor, distribution: str, fraction: Tensor) -> Tensor:
    # Weights are counted in units of 2**unit, which gives their total 62 bits.
    significands, exponents = _significand_and_exponent(table[:, 1])
    totals = significands << _POINT - 53 >> (exponents[-1] - exponents).clamp(0, 63)
    unit = exponents[-1] - (_POINT - 53)
    point = _fraction_of(fraction, totals[-1])
    block = torch.searchsorted(totals, point, right=True).clamp(max=len(table) - 1)
    ids = block[:, None] * BLOCK + torch.arange(BLOCK, device=table.device)
    weights = (_weights(table, distribution, ids) * (-unit).float().exp2()).long()
    reached = torch.where(block > 0, totals[block - 1], 0)[:, None] + (weights.cumsum(1) - weights)
    return torch.where((weights > 0) & (reached <= point[:, None]), ids, -1).amax(1)


def _drawn_ids(seed: Tensor, table: Tensor, distribution: str, classes: int, count: int) -> Tensor:
    def redrawn(positions: Array) -> Tensor:
        return _draw_allowed(table, distribution, _random_fractions(seed, as_tensor(positions + 1)))

    all_positions = torch.arange(0, 2 * count, 2, device=seed.device)
    key, entries, positions = as_small_arrays(count, seed, table, all_positions)
    ids = _propose(distribution, classes, _random_fractions(key, positions))
    if distribution == "unigram":
        rows = entries[:, 0][ids]
        keeps = top_bits(random_bits(key, positions + 1), 31) < rows >> 32
        return as_tensor(library_of(ids).where(keeps, ids, rows & 2**32 - 1))
    is_refused = ~_is_allowed(entries, ids)
    if not may_look(seed):
        return torch.where(is_refused, redrawn(positions), ids)
    if is_refused.any():
        as_tensor(ids)[as_tensor(is_refused)] = redrawn(positions[is_refused])
    return as_tensor(ids)


def _aten_draw_classes(
    seed: Tensor, table: Tensor, distribution: str, classes: int, shape: list[int]
) -> Tensor:
    return _drawn_ids(seed, table, distribution, classes, math.prod(shape)).view(shape)


draw_classes = Kernel(
    "_draw_classes(Tensor seed, Tensor table, str distribution, SymInt classes, SymInt[] shape) -> Tensor",
    fake=lambda seed, table, distribution, classes, shape: seed.new_empty(shape),
    aten=_aten_draw_classes,
)


def _log_probs(table: Tensor, distribution: str, ids: Tensor) -> Tensor:
    """For 1-D ids."""
    classes, entries = as_small_arrays(ids.shape[0], ids, table)
    if distribution == "unigram":
        return -_magnitudes(entries[:, 1][classes])
    return _weights(entries, distribution, classes).log() - _magnitudes(entries[-1:, 1]).log()


def _of_targets(log_counts: Tensor, ids: Tensor, must_be_drawable: bool) -> Tensor:
    """Those of checked `ids`, with 0 for the ignored ones."""
    results = log_counts.view(ids.shape).masked_fill(ids < 0, 0)
    if must_be_drawable and not is_transformed():
        require(results > -torch.inf, lambda: never_drawn(int(ids[results == -torch.inf][0])))
    return results


def _aten_class_log_probs(
    ids: Tensor,
    table: Tensor,
    distribution: str,
    classes: int,
    offset: float,
    ignore_index: int | None,
    must_be_drawable: bool,
) -> Tensor:
    ids = checked_ids(ids, classes, ignore_index, "ids" if ignore_index is None else "target")
    log_counts = _log_probs(table, distribution, ids.clamp(min=0).flatten()) + offset
    return _of_targets(log_counts, ids, must_be_drawable)


# float32 `log q + offset`. With an `ignore_index` the ids are targets, and the ignored ones give 0.
class_log_probs = Kernel(
    "_class_log_probs(Tensor ids, Tensor table, str distribution, SymInt classes, float offset,"
    " int? ignore_index, bool must_be_drawable) -> Tensor",
    fake=lambda ids, *_: ids.new_empty(ids.shape, dtype=torch.float32),
    aten=_aten_class_log_probs,
    portable=_aten_class_log_probs,
)


def _aten_draw_candidates(
    seed: Tensor,
    target: Tensor,
    table: Tensor,
    distribution: str,
    classes: int,
    shape: list[int],
    offset: float,
    ignore_index: int,
    must_be_drawable: bool,
    needs_log_counts: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    target = checked_ids(target, classes, ignore_index, "target")
    negatives = _drawn_ids(seed, table, distribution, classes, math.prod(shape))
    counted = negatives if needs_log_counts else negatives[:0]
    log_counts = _log_probs(table, distribution, torch.cat([counted, target.clamp(min=0).flatten()])) + offset
    of_negatives, of_targets = log_counts.split([len(counted), target.numel()])
    return (
        negatives.view(shape),
        of_negatives.view(shape) if needs_log_counts else of_negatives,
        _of_targets(of_targets, target, must_be_drawable),
    )


def _fake_draw_candidates(
    seed: Tensor,
    target: Tensor,
    table: Tensor,
    distribution: str,
    classes: int,
    shape: list[int],
    offset: float,
    ignore_index: int,
    must_be_drawable: bool,
    needs_log_counts: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    target_log_count = target.new_empty(target.shape, dtype=torch.float32)
    return (
        seed.new_empty(shape),
        target_log_count.new_empty(shape if needs_log_counts else 0),
        target_log_count,
    )


# Both of those in one call: the negatives, their log counts (empty unless needed), and the targets'.
draw_candidates = Kernel(
    "_draw_candidates(Tensor seed, Tensor target, Tensor table, str distribution, SymInt classes,"
    " SymInt[] shape, float offset, int ignore_index, bool must_be_drawable, bool needs_log_counts)"
    " -> (Tensor, Tensor, Tensor)",
    fake=_fake_draw_candidates,
    aten=_aten_draw_candidates,
)
