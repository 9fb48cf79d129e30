"""Trains a linear classifier on a table's numeric columns, and compares three ways to feed them to it.

    python examples/tabular.py
    python examples/tabular.py --csv customers.csv --label churned

The default data is the UCI set of handwritten digits (E. Alpaydin, C. Kaynak) that comes with scikit-learn.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from tables import Layout, TableError, as_ids, as_numbers, read_table
from torch import Tensor, nn

from torch_ops import BatchBucketize, BucketEmbedding

LEAST_ROWS_PER_CLASS = 5  # One to test on, and some to learn from.


class Standardised(nn.Module):
    """One weight per column and class, and another for a missing value."""

    def __init__(self, data: Tensor, classes: int) -> None:
        super().__init__()
        self.mean = data.nanmean(0)
        deviation = (data - self.mean).square().nanmean(0).sqrt()
        self.scale = torch.where(deviation > 0, 1 / deviation, 0)
        self.linear = nn.Linear(2 * data.shape[1], classes, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        scores = ((features - self.mean) * self.scale).nan_to_num()
        return self.linear(torch.cat([scores, features.isnan()], 1).float())


class Bucketed(nn.Module):
    """One weight per bucket and class: each column's embedding is its share of the logits."""

    def __init__(self, bucketize: BatchBucketize, classes: int, interpolate: bool) -> None:
        super().__init__()
        self.embedding = BucketEmbedding(bucketize, classes, interpolate=interpolate)

    def forward(self, features: Tensor) -> Tensor:
        return self.embedding(features).sum(1)


def fit(model: nn.Module, features: Tensor, labels: Tensor, steps: int) -> Tensor:
    """Logistic regression with a unit normal prior on the weights. Returns the bias, which has no prior."""
    bias = nn.Parameter(labels.bincount().log())
    optimizer = torch.optim.LBFGS([*model.parameters(), bias], max_iter=steps, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        prior = sum(weight.square().sum() for weight in model.parameters()) / 2
        value = F.cross_entropy(model(features) + bias, labels) + prior / len(labels)
        value.backward()
        return value

    optimizer.step(loss)
    return bias.detach()


def mean_auc(logits: Tensor, labels: Tensor) -> float:
    """Of each class against the rest."""
    scores = logits.double().log_softmax(1)
    return float(np.mean([roc_auc_score(labels == c, scores[:, c]) for c in labels.unique()]))


def load_csv(path: Path, label: str, layout: Layout, decimal: str | None) -> tuple[pd.DataFrame, pd.Series]:
    table = read_table(path, [label], layout)
    if unlabelled := table[label].isna().sum():
        print(f"Left out {unlabelled} rows without a label.")
        table = table.dropna(subset=label)
    spellings = as_ids(table.pop(label))
    labels = spellings.str.casefold()
    if merged := spellings.nunique() - labels.nunique():
        print(f"Merged {merged} classes into others that differ only in letter case.")
    counts = labels.value_counts()
    if len(counts) < 2:
        raise TableError(f"column {label!r} must have two classes or more, but has {len(counts)}")
    if counts.min() < LEAST_ROWS_PER_CLASS:
        rarest = counts.idxmin()
        raise TableError(
            f"line {(labels == rarest).idxmax()}: class '{rarest}' of column {label!r} "
            f"has {counts.min()} rows, and each class needs {LEAST_ROWS_PER_CLASS}"
        )
    columns = {name: as_numbers(table[name], decimal) for name in table}
    if text := [name for name, column in columns.items() if column is None]:
        print(f"Left out columns that are not numeric: {', '.join(text)}.")
    if len(text) == len(columns):
        raise TableError(f"{path} has no numeric column beside {label!r}")
    features = pd.DataFrame({name: column for name, column in columns.items() if column is not None})
    return features.replace([np.inf, -np.inf], np.nan), labels


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--csv", type=Path, help="a table; empty cells are missing values")
    parser.add_argument("--label", help="the column to predict")
    Layout.add_options(parser)
    parser.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help=". or , if the cells do not tell"
    )
    parser.add_argument("--buckets", type=positive, default=32, help="per column (default: 32)")
    parser.add_argument("--steps", type=positive, default=100, help="of L-BFGS (default: 100)")
    options = parser.parse_args()
    if (options.csv is None) != (options.label is None):
        parser.error("--csv and --label go together")

    if options.csv is None:
        table, names = load_digits(return_X_y=True, as_frame=True)
    else:
        try:
            table, names = load_csv(options.csv, options.label, Layout.from_options(options), options.decimal)
        except TableError as error:
            sys.exit(f"error: {error}")
    codes, distinct = pd.factorize(names)
    # Float64 keeps timestamps and long numbers apart. The tables are float32 all the same.
    features, labels = torch.tensor(table.to_numpy(np.float64)), torch.tensor(codes)
    train, test = train_test_split(np.arange(len(labels)), test_size=0.25, stratify=codes, random_state=0)
    classes = len(distinct)
    print(
        f"{features.shape[1]} columns, {classes} classes, {len(train)} rows to train on, {len(test)} held out"
    )

    torch.manual_seed(0)
    bucketize = BatchBucketize.from_quantiles(features[train], options.buckets)
    models = {
        "standardised": Standardised(features[train], classes),
        "bucketed": Bucketed(bucketize, classes, interpolate=False),
        "interpolated": Bucketed(bucketize, classes, interpolate=True),
    }
    print(f"{'inputs':14}held-out AUC")
    for name, model in models.items():
        bias = fit(model, features[train], labels[train], options.steps)
        with torch.no_grad():
            print(f"{name:14}{mean_auc(model(features[test]) + bias, labels[test]):.3f}")


if __name__ == "__main__":
    main()
