"""Trains a click model on a table: a classifier on embeddings of its numeric and its text columns.

    python examples/tabular.py
    python examples/tabular.py --csv customers.csv --label churned

The default data is the UCI set of handwritten digits (E. Alpaydin, C. Kaynak) that comes with scikit-learn.
"""

import argparse
import copy
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from tables import Layout, TableError, as_ids, as_numbers, read_table
from torch import Tensor, nn

from torch_ops import BatchBucketize, BucketEmbedding, EmbeddingBags, optim

LEAST_ROWS_PER_CLASS = 5  # One to test on, one to choose the epoch by, and some to learn from.
LEAST_ROWS_PER_VALUE = 2  # A rarer value teaches its column's row for unknown ones.
UNKNOWN, MISSING = 0, 1  # the first two ids of a text column
WIDTH, HIDDEN, BATCH, PATIENCE = 8, 64, 256, 5


class Rows(NamedTuple):
    numbers: Tensor  # (N, numeric columns); float64 keeps timestamps and long numbers apart
    ids: Tensor  # (N, text columns)
    labels: Tensor  # (N,)

    def take(self, positions: Tensor | np.ndarray) -> "Rows":
        return Rows(*(part[positions] for part in self))


class ClickModel(nn.Module):
    """A linear layer and a small network, side by side on all columns' embeddings."""

    def __init__(self, bucketize: BatchBucketize, table_sizes: list[int], classes: int) -> None:
        super().__init__()
        self.numbers = BucketEmbedding(bucketize, WIDTH, interpolate=True, sparse=True)
        self.texts = EmbeddingBags(table_sizes, WIDTH, sparse=True) if table_sizes else None
        features = (len(bucketize.indices) + len(table_sizes)) * WIDTH
        self.wide = nn.Linear(features, classes)
        self.deep = nn.Sequential(
            nn.Linear(features, HIDDEN), nn.ReLU(), nn.Dropout(0.3), nn.Linear(HIDDEN, classes)
        )

    def forward(self, rows: Rows) -> Tensor:
        columns = self.numbers(rows.numbers)
        if self.texts is not None:
            columns = torch.cat([columns, self.texts(rows.ids)], 1)
        return self.wide(columns.flatten(1)) + self.deep(columns.flatten(1))

    @torch.no_grad()
    def log_probs(self, rows: Rows) -> Tensor:
        self.eval()
        parts = torch.arange(len(rows.labels)).split(2**14)
        return torch.cat([self(rows.take(part)) for part in parts]).double().log_softmax(1)


def fit(model: ClickModel, train: Rows, validation: Rows, epochs: int) -> int:
    """Keeps the weights of the epoch with the least validation loss, and returns its number."""
    optimizer = optim.Adagrad(model.parameters(), lr=0.03)
    # A small table is passed over several times an epoch, so that patience counts enough steps.
    passes = -(-20 * BATCH // len(train.labels))
    best_loss, best_epoch, best_state = torch.inf, 0, model.state_dict()
    for epoch in range(1, epochs + 1):
        model.train()
        order = torch.cat([torch.randperm(len(train.labels)) for _ in range(passes)])
        for batch in map(train.take, order.split(BATCH)):
            optimizer.zero_grad()
            F.cross_entropy(model(batch), batch.labels).backward()
            optimizer.step()
        loss = float(F.nll_loss(model.log_probs(validation), validation.labels))
        if loss < best_loss:
            best_loss, best_epoch, best_state = loss, epoch, copy.deepcopy(model.state_dict())
        elif epoch - best_epoch == PATIENCE:
            break
    model.load_state_dict(best_state)
    return best_epoch


def boosted_scores(train: Rows, test: Rows) -> Tensor:
    """scikit-learn's gradient boosting with its defaults. It takes the 255 commonest ids of a column."""

    def features(rows: Rows) -> np.ndarray:
        return torch.cat([rows.numbers, rows.ids.where(rows.ids < 255, UNKNOWN)], 1).numpy()

    is_text = [False] * train.numbers.shape[1] + [True] * train.ids.shape[1]
    is_known = ~np.isnan(features(train)).all(0)  # It refuses a column without any value.
    booster = HistGradientBoostingClassifier(categorical_features=np.array(is_text)[is_known], random_state=0)
    booster.fit(features(train)[:, is_known], train.labels)
    return torch.from_numpy(booster.predict_proba(features(test)[:, is_known]))


def mean_auc(scores: Tensor, labels: Tensor) -> float:
    """Of each class against the rest."""
    return float(np.mean([roc_auc_score(labels == c, scores[:, c]) for c in labels.unique()]))


def text_ids(texts: pd.DataFrame, train: np.ndarray) -> tuple[Tensor, list[int]]:
    """Ids in order of frequency among the `train` rows, and the size of each column's table."""
    ids, sizes = np.empty(texts.shape, dtype=np.int64), []
    for position, (_, column) in enumerate(texts.items()):
        counts = column.iloc[train].value_counts()
        known = counts.index[counts >= LEAST_ROWS_PER_VALUE]
        found = known.get_indexer(column)
        ids[:, position] = np.where(column.isna(), MISSING, np.where(found < 0, UNKNOWN, found + 2))
        sizes.append(len(known) + 2)
    return torch.from_numpy(ids), sizes


def checked_labels(cells: pd.Series) -> pd.Series:
    spellings = as_ids(cells)
    labels = spellings.str.casefold()
    if merged := spellings.nunique() - labels.nunique():
        print(f"Merged {merged} classes into others that differ only in letter case.")
    counts = labels.value_counts()
    if len(counts) < 2:
        raise TableError(f"column {cells.name!r} must have two classes or more, but has {len(counts)}")
    if counts.min() < LEAST_ROWS_PER_CLASS:
        rarest = counts.idxmin()
        raise TableError(
            f"line {(labels == rarest).idxmax()}: class '{rarest}' of column {cells.name!r} "
            f"has {counts.min()} rows, and each class needs {LEAST_ROWS_PER_CLASS}"
        )
    return labels


def load_csv(
    path: Path, label: str, categorical: list[str], layout: Layout, decimal: str | None
) -> tuple[pd.DataFrame, pd.DataFrame, pd.Series]:
    """The numeric columns, the text columns and the labels."""
    table = read_table(path, [label, *categorical], layout)
    if unlabelled := table[label].isna().sum():
        print(f"Left out {unlabelled} rows without a label.")
        table = table.dropna(subset=label)
    labels = checked_labels(table.pop(label))
    table = table.dropna(axis=1, how="all")
    if table.columns.empty:
        raise TableError(f"{path} has no column with values beside {label!r}")
    parsed = {name: None if name in categorical else as_numbers(table[name], decimal) for name in table}
    numbers = {name: column for name, column in parsed.items() if column is not None}
    texts = {name: as_ids(table[name]).str.casefold() for name in table if name not in numbers}
    finite = pd.DataFrame(numbers, table.index).replace([np.inf, -np.inf], np.nan)
    return finite, pd.DataFrame(texts, table.index), labels


def split(positions: np.ndarray, labels: np.ndarray, share: float) -> list[np.ndarray]:
    """Sets a share of the rows aside, and at least one of each class."""
    size = max(round(share * len(positions)), labels.max() + 1)
    return train_test_split(positions, test_size=size, stratify=labels[positions], random_state=0)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--csv", type=Path, help="a table; empty cells are missing values")
    parser.add_argument("--label", help="the column to predict")
    parser.add_argument("--categorical", default="", help="columns whose numbers are ids: a,b,c")
    Layout.add_options(parser)
    parser.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help=". or , if the cells do not tell"
    )
    parser.add_argument("--buckets", type=positive, default=64, help="per numeric column (default: 64)")
    parser.add_argument("--epochs", type=positive, default=50, help="at most (default: 50)")
    options = parser.parse_args()
    if (options.csv is None) != (options.label is None):
        parser.error("--csv and --label go together")
    return options


def main() -> None:
    options = parse_options()
    if options.csv is None:
        numbers, names = load_digits(return_X_y=True, as_frame=True)
        texts = pd.DataFrame(index=numbers.index)
    else:
        categorical = [name.strip() for name in options.categorical.split(",") if name.strip()]
        try:
            layout = Layout.from_options(options)
            numbers, texts, names = load_csv(options.csv, options.label, categorical, layout, options.decimal)
        except TableError as error:
            sys.exit(f"error: {error}")
    labels, classes = pd.factorize(names)
    known, test = split(np.arange(len(labels)), labels, 0.25)
    train, validation = split(known, labels, 0.1)
    ids, table_sizes = text_ids(texts, train)
    rows = Rows(torch.tensor(numbers.to_numpy(np.float64)), ids, torch.tensor(labels))
    print(
        f"{numbers.shape[1]} numeric and {texts.shape[1]} text columns, {len(classes)} classes, "
        f"{len(known)} rows to train on, {len(test)} held out"
    )
    if unknown := int((ids[test] == UNKNOWN).sum()):
        print(
            f"{unknown} held-out cells have a value that is new or rare, and get their column's row for those."
        )

    torch.manual_seed(0)
    start = time.perf_counter()
    bucketize = BatchBucketize.from_quantiles(rows.numbers[train], options.buckets)
    model = ClickModel(bucketize, table_sizes, len(classes))
    epoch = fit(model, rows.take(train), rows.take(validation), options.epochs)
    print(f"Kept epoch {epoch}, after {time.perf_counter() - start:.1f} s of training.")
    held_out = rows.take(test)
    print(f"{'model':14}held-out AUC")
    print(f"{'embeddings':14}{mean_auc(model.log_probs(held_out), held_out.labels):.3f}")
    print(f"{'boosting':14}{mean_auc(boosted_scores(rows.take(known), held_out), held_out.labels):.3f}")


if __name__ == "__main__":
    main()
