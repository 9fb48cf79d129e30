"""Record golden vectors from Caffe2's BatchBucketize (shipped in torch 1.8.1; CPU, float32).

Usage: python gen_caffe2.py SEED OUT_DIR [--grow N]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from caffe2.python import core, workspace


def bucketize(x, indices, lists):
    case = dict(
        input=np.asarray(x, np.float32),
        indices=np.asarray(indices, np.int32),
        boundaries=np.array([edge for edges in lists for edge in edges], np.float32),
        lengths=np.array([len(edges) for edges in lists], np.int32),
    )
    for name, value in case.items():
        workspace.FeedBlob(name, value)
    workspace.RunOperatorOnce(core.CreateOperator("BatchBucketize", list(case), ["output"]))
    return dict(case, output=workspace.FetchBlob("output"))


def cases(rng, grow):
    rows, columns = 16 + 7 * grow, 6 + grow
    every = np.arange(columns)

    def values(count=rows):
        return rng.normal(size=(count, columns))

    def sorted_lists(lengths):
        return [np.sort(rng.normal(size=n)).astype(np.float32) for n in lengths]

    def some_lists(count=columns):
        return sorted_lists(rng.integers(1, 8, size=count))

    example = [
        [1.42, 2.07, 3.19, 0.55, 4.32],
        [4.57, 2.30, 0.84, 4.48, 3.09],
        [0.89, 0.26, 2.41, 0.47, 1.05],
        [0.03, 2.97, 2.43, 4.36, 3.11],
        [2.74, 5.77, 0.90, 2.63, 0.38],
    ]
    yield "example", bucketize(example, [0, 1, 4], [[0.5, 1.0], [1.5, 2.5, 3.5], [2.5]])
    yield "random", bucketize(values(), np.sort(rng.choice(columns, 4, replace=False)), some_lists(4))
    yield "long_lists", bucketize(values(4 * rows), every, sorted_lists(2 ** (every + 2) + every % 3 - 1))

    repeats = [np.sort(rng.integers(-2, 3, size=n)) for n in rng.integers(6, 12, size=columns)]
    yield "duplicate_boundaries", bucketize(rng.integers(-6, 7, (rows, columns)) / 2, every, repeats)

    lists = some_lists()
    ties = np.stack([rng.choice(edges, rows) for edges in lists], axis=1)
    below, above = (np.nextafter(ties, np.float32(way)) for way in (-np.inf, np.inf))
    yield "ties", bucketize(np.concatenate([ties, below, above]), every, lists)

    inf, top, tiny = np.inf, np.finfo(np.float32).max, 1e-45
    special = rng.permutation([np.nan, inf, -inf, 0.0, -0.0, tiny, -tiny, top, -top, 1.0, -1.0])
    lists = [[-1, 0.0, 1], [-1, -0.0, 1], [-0.0, 0.0], [-inf, 0, inf], [-tiny, tiny], [-top, top], []]
    yield "special_values", bucketize(special[:, None], [0] * len(lists), lists)

    lengths = rng.integers(1, 5, size=columns)
    lengths[[0, 2, 3, -1]] = 0
    yield "empty_lists", bucketize(values(), every, sorted_lists(lengths))
    yield "all_lists_empty", bucketize(values(), every, [[]] * columns)
    yield "unsorted_indices", bucketize(values(), np.roll(every[::-1], 2), some_lists())
    yield (
        "repeated_indices",
        bucketize(values(), rng.integers(columns, size=2 * columns), some_lists(2 * columns)),
    )
    yield "no_rows", bucketize(values(0), every, some_lists())
    yield "no_indices", bucketize(values(), [], [])

    # Caffe2 accepts these two although the lists are not in order.
    yield "unsorted_boundaries", bucketize(values(), every, [rng.normal(size=5) for _ in every])
    lists = sorted_lists([5] * columns)
    for column, edges in enumerate(lists):
        edges[column % 5] = np.nan
    yield "nan_boundaries", bucketize(values(), every, lists)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("--grow", type=int, default=0, help="enlarge every size by this many steps")
    args = parser.parse_args()
    args.out_dir.mkdir(parents=True, exist_ok=True)
    for name, case in cases(np.random.default_rng(args.seed), args.grow):
        path = args.out_dir / f"caffe2_bucketize_{name}.npz"
        np.savez_compressed(path, peer=f"caffe2 in torch {torch.__version__}", **case)


if __name__ == "__main__":
    main()
