"""Builds the samplers' tables. Both kinds are int64 with two columns, and hold reals as float64 bits.

An alias table has a row per class: `threshold << 32 | alias`, then log q. A draw picks a row evenly, and
keeps its class if 31 random bits are below the threshold; otherwise it takes the alias.

A block table serves distributions that have a formula. It has a row per 64 classes: a bit for each class
that may be drawn, then the total weight up to and including this block.
"""

import numpy as np
from numpy.typing import NDArray

from ..ops.sampler import BLOCK


def nothing_to_draw() -> ValueError:
    return ValueError("a sampler must have a class left to draw, but all are excluded or have count 0")


def alias_table(weights: NDArray[np.float64]) -> NDArray[np.int64]:
    """Walker's table by one sweep: heavy classes fill the light ones' rows in order, and each other's.

    Masses are whole multiples of 2**-31 of a row, so all the sums are exact.
    """
    classes, row, total = len(weights), 2**31, weights.sum()
    if not total > 0:
        raise nothing_to_draw()
    if classes >= 2**31:
        raise ValueError(f"counts must have fewer than 2**31 classes, got {classes}")
    table = np.empty((classes, 2), dtype=np.int64)
    with np.errstate(divide="ignore"):
        table[:, 1] = (np.log(weights) - np.log(total)).view(np.int64)
    masses = np.rint(weights / total * (classes * row)).astype(np.int64)
    masses[masses.argmax()] += classes * row - masses.sum()

    light, heavy = np.flatnonzero(masses < row), np.flatnonzero(masses >= row)
    deficits = np.concatenate([[0], np.cumsum(row - masses[light])])
    surpluses = np.cumsum(masses[heavy] - row)
    table[light, 0] = masses[light] << 32 | heavy[surpluses.searchsorted(deficits[:-1], "right")]
    # A heavy class gives past its surplus to finish a light row, and the next heavy class makes that up.
    overdrawn = deficits[deficits.searchsorted(surpluses)] - surpluses
    following = np.append(heavy[1:], heavy[-1])
    table[heavy, 0] = np.where(overdrawn > 0, (row - overdrawn) << 32 | following, heavy)
    return table


def check_alias_table(table: NDArray[np.int64]) -> None:
    """The two columns say the same thing twice, up to the rounding of the masses."""
    classes, row = len(table), 2**31
    thresholds, aliases, log_q = table[:, 0] >> 32, table[:, 0] & 2**32 - 1, table[:, 1].view(np.float64)
    is_unused = aliases == np.arange(classes)
    if (
        thresholds.min() < 0
        or thresholds[is_unused].any()
        or aliases.max() >= classes
        or not log_q.max() < 1e-9
    ):
        raise ValueError("its table has entries out of range")
    masses, q = thresholds + np.bincount(aliases, row - thresholds, classes), np.exp(log_q)
    errors = np.abs(masses - q * (classes * row)) - masses * 1e-12
    is_largest = masses >= masses.max() - classes  # One of them makes up for the others' rounding.
    if abs(q.sum() - 1) > 1e-10 or (errors > np.where(is_largest, classes, 1)).any():
        raise ValueError("its table does not draw the probabilities that it states")


def allowed_classes(table: NDArray[np.int64], classes: int) -> NDArray[np.bool_]:
    """(V,): the bits of a block table."""
    words = np.ascontiguousarray(table[:, 0])
    return np.unpackbits(words.view(np.uint8), count=classes, bitorder="little").view(np.bool_)


def excluded_classes(table: NDArray[np.int64], classes: int) -> NDArray[np.int64]:
    """The classes whose bit is clear. Only the blocks that have one are unpacked."""
    blocks = np.flatnonzero(table[:, 0] != -1)
    clear = np.flatnonzero(~allowed_classes(table[blocks], len(blocks) * BLOCK))
    ids = blocks[clear // BLOCK] * BLOCK + clear % BLOCK
    return ids[ids < classes]


def check_block_table(table: NDArray[np.int64], distribution: str, classes: int) -> None:
    rebuilt = block_table(distribution, classes, excluded_classes(table, classes))
    totals, expected = table[:, 1].view(np.float64), rebuilt[:, 1].view(np.float64)
    if (table[:, 0] != rebuilt[:, 0]).any() or not np.allclose(totals, expected, rtol=1e-10, atol=1e-14):
        raise ValueError(f"its table is not one for {classes} classes")


def block_table(distribution: str, classes: int, excluded: NDArray[np.int64]) -> NDArray[np.int64]:
    """`excluded` has no repeats."""
    starts = np.arange(0, classes, BLOCK)
    sizes = np.minimum(classes - starts, BLOCK)
    allowed = np.uint64(2**64 - 1) >> (BLOCK - sizes).astype(np.uint64)
    np.bitwise_xor.at(allowed, excluded // BLOCK, np.uint64(1) << (excluded % BLOCK).astype(np.uint64))
    if not allowed.any():
        raise nothing_to_draw()
    is_uniform = distribution == "uniform"
    weights = sizes.astype(np.float64) if is_uniform else np.log1p(sizes / (starts + 1))
    np.subtract.at(weights, excluded // BLOCK, 1 if is_uniform else np.log1p(1 / (excluded + 1)))
    return np.stack([allowed.view(np.int64), np.cumsum(weights * (allowed != 0)).view(np.int64)], 1)
