"""The kernels behind every sampler, with ATen versions that make the same draws."""

import math
from typing import Any

import torch
from torch import Tensor

from .._core.ids import checked_ids, require
from .._core.private import is_transformed
from .._core.randomness import random_bits, random_uniform, top_bits
from .._core.registration import Kernel
from .tables import BLOCK, LOG_UNIFORM, UNIFORM, UNIGRAM


def _reals(table: Tensor) -> Tensor:
    return table[:, 1].view(torch.float64)


def _is_allowed(table: Tensor, ids: Tensor) -> Tensor:
    return table[:, 0][ids >> 6] >> (ids & BLOCK - 1) & 1 == 1


def _weights(distribution: int, ids: Tensor) -> Tensor:
    return (
        torch.ones_like(ids, dtype=torch.float64)
        if distribution == UNIFORM
        else (1 / (ids.double() + 1)).log1p()
    )


def _draw_allowed(table: Tensor, distribution: int, uniform: Tensor) -> Tensor:
    totals = _reals(table).contiguous()
    point = uniform * totals[-1]
    block = torch.searchsorted(totals, point, right=True).clamp(max=len(table) - 1)
    ids = block[:, None] * BLOCK + torch.arange(BLOCK, device=table.device)
    weights = _weights(distribution, ids) * _is_allowed(table, ids)
    reached = torch.where(block > 0, totals[block - 1], 0)[:, None] + (weights.cumsum(1) - weights)
    return torch.where((weights > 0) & (reached <= point[:, None]), ids, -1).amax(1)


def _aten_draw_classes(
    seed: Tensor, table: Tensor, distribution: int, classes: int, shape: list[int]
) -> Tensor:
    positions = torch.arange(0, 2 * math.prod(shape), 2, device=seed.device)
    point = random_uniform(seed, positions) * (
        math.log1p(classes) if distribution == LOG_UNIFORM else classes
    )
    ids = (point.exp() - 1 if distribution == LOG_UNIFORM else point).long().clamp(max=classes - 1)
    if distribution == UNIGRAM:
        entries = table[:, 0][ids]
        ids = torch.where(
            top_bits(random_bits(seed, positions + 1), 31) < entries >> 32, ids, entries & 2**32 - 1
        )
    elif not seed.is_cpu or is_transformed():
        redrawn = _draw_allowed(table, distribution, random_uniform(seed, positions + 1))
        ids = torch.where(_is_allowed(table, ids), ids, redrawn)
    elif (refused := ~_is_allowed(table, ids)).any():
        ids[refused] = _draw_allowed(table, distribution, random_uniform(seed, positions[refused] + 1))
    return ids.view(shape)


def _aten_class_log_probs(
    ids: Tensor,
    table: Tensor,
    distribution: int,
    classes: int,
    offset: float,
    ignore_index: int | None,
    must_be_drawable: bool,
) -> Tensor:
    ids = checked_ids(ids, classes, ignore_index, "ids" if ignore_index is None else "target")
    present = ids.clamp(min=0).flatten()
    if distribution == UNIGRAM:
        log_probs = _reals(table)[present]
    else:
        log_probs = (_weights(distribution, present) * _is_allowed(table, present)).log() - _reals(table)[
            -1
        ].log()
    results = torch.where(ids < 0, 0, log_probs.view(ids.shape) + offset).float()
    if must_be_drawable and not is_transformed():
        require(results > -torch.inf, lambda: never_drawn(int(ids[results == -torch.inf][0])))
    return results


def never_drawn(target: int) -> ValueError:
    return ValueError(
        f"target holds class {target}, which the sampler never draws, so it cannot be learnt. "
        "Add 1 to the counts, or ignore that target (ignore_index)."
    )


draw_classes = Kernel(
    "_draw_classes(Tensor seed, Tensor table, int distribution, SymInt classes, SymInt[] shape) -> Tensor",
    fake=lambda seed, table, distribution, classes, shape: seed.new_empty(shape),
    aten=_aten_draw_classes,
)

# float32 `log q + offset`. With an `ignore_index` the ids are targets, and the ignored ones give 0.
class_log_probs = Kernel(
    "_class_log_probs(Tensor ids, Tensor table, int distribution, SymInt classes, float offset,"
    " int? ignore_index, bool must_be_drawable) -> Tensor",
    fake=lambda ids, *_: ids.new_empty(ids.shape, dtype=torch.float32),
    aten=_aten_class_log_probs,
)


def _aten_draw_candidates(
    seed: Tensor,
    target: Tensor,
    table: Tensor,
    distribution: int,
    classes: int,
    shape: list[int],
    offset: float,
    ignore_index: int,
    must_be_drawable: bool,
    needs_log_counts: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    source = table, distribution, classes
    target_log_count = _aten_class_log_probs(target, *source, offset, ignore_index, must_be_drawable)
    negatives = _aten_draw_classes(seed, *source, shape)
    if not needs_log_counts:
        return negatives, target_log_count.new_empty(0), target_log_count
    return negatives, _aten_class_log_probs(negatives, *source, offset, None, False), target_log_count


def _fake_draw_candidates(seed: Tensor, target: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    shape, target_log_count = args[3], target.new_empty(target.shape, dtype=torch.float32)
    return seed.new_empty(shape), target_log_count.new_empty(shape if args[-1] else 0), target_log_count


# Both of those in one call: the negatives, their log counts (empty unless needed), and the targets'.
draw_candidates = Kernel(
    "_draw_candidates(Tensor seed, Tensor target, Tensor table, int distribution, SymInt classes,"
    " SymInt[] shape, float offset, int ignore_index, bool must_be_drawable, bool needs_log_counts)"
    " -> (Tensor, Tensor, Tensor)",
    fake=_fake_draw_candidates,
    aten=_aten_draw_candidates,
)
