"""Boundaries that share a column's values out evenly."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, repeat

import numpy as np
import torch


def fit_columns(columns: Iterator[np.ndarray], num_buckets: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """`column_quantiles` of each. Threads sort a few at a time, so that the data is never copied whole."""
    threads = min(torch.get_num_threads(), 8)
    fits: list[tuple[np.ndarray, np.ndarray]] = []
    with ThreadPoolExecutor(threads) as pool:
        while few := list(islice(columns, threads)):
            fits.extend(pool.map(column_quantiles, few, repeat(num_buckets)))
    return fits


def column_quantiles(column: np.ndarray, num_buckets: int) -> tuple[np.ndarray, np.ndarray]:
    """The boundaries, and the least and greatest finite value if there are any. All occur in `column`."""
    ordered = np.sort(column)
    if ordered.dtype.kind == "f":
        ordered = ordered[: ordered.searchsorted(ordered.dtype.type(np.nan))]
        infinity = ordered.dtype.type(np.inf)
        finite = ordered[ordered.searchsorted(-infinity, "right") : ordered.searchsorted(infinity)]
    else:
        finite = ordered
    extremes = np.concatenate([finite[:1], finite[-1:]])

    if len(ordered) > num_buckets:
        # If no value has more than a bucket's share, the plain quantiles are the answer.
        share = len(ordered) // num_buckets
        if not (ordered[share:] == ordered[:-share]).any():
            return ordered[(np.arange(1, num_buckets) * len(ordered) - 1) // num_buckets], extremes
    lasts = np.flatnonzero(ordered[1:] != ordered[:-1])  # of each distinct value but the greatest
    if len(lasts) >= num_buckets:
        lasts = lasts[_even_cuts(np.diff(lasts, prepend=-1, append=len(ordered) - 1), num_buckets)]
    return ordered[lasts], extremes


def _even_cuts(counts: np.ndarray, num_buckets: int) -> np.ndarray:
    """Which distinct value ends each bucket but the last, given more values than buckets.

    A value that is more frequent than a bucket's share counts as exactly one share, which leaves more buckets
    for the rest. So no two cuts fall on one value. The arithmetic is in integers, and exact.
    """
    mass, shares = counts.sum(), num_buckets  # of the values that are not capped
    for count in np.sort(counts)[::-1][: num_buckets - 1]:
        if count * shares <= mass:
            break
        mass, shares = mass - count, shares - 1
    return np.minimum(counts * shares, mass).cumsum().searchsorted(np.arange(1, num_buckets) * mass)
