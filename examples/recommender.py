"""Predicts a user's next item with a GRU, and compares the output heads."""

import argparse
import copy
import functools
import itertools
import math
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from interactions import COLUMNS, TEST, TRAINING, VALIDATION, Histories, complete_journey, read_log
from tables import Layout, TableError
from torch import Tensor, nn
from tqdm import tqdm

import torch_ops
from torch_ops import optim

TOP = 10
METRICS = (f"recall@{TOP}", f"NDCG@{TOP}", "MRR")
NDCG = 1  # its place among them
SAMPLED_HEADS = {
    "sampled": torch_ops.SampledSoftmax,
    "nce": torch_ops.NCE,
    "sigmoid": torch_ops.SampledSigmoid,
}
TITLES = {"sampled": "sampled softmax", "nce": "NCE", "sigmoid": "sampled sigmoid", "full": "full softmax"}


def full_softmax(counts: Tensor, dimensions: int) -> torch_ops.FullSoftmax:
    """Its bias starts at the log frequencies, as a sampled head's does."""
    head = torch_ops.FullSoftmax(dimensions, len(counts))
    head.get_parameter("bias").detach().copy_((counts / counts.sum()).log())
    return head


class Recommender(nn.Module):
    """`history` is how many of a user's latest items are neither negatives nor recommended."""

    def __init__(self, data: Histories, loss: str, dimensions: int, negatives: int, history: int) -> None:
        super().__init__()
        classes, self.history = len(data.catalogue), history
        self.head: torch_ops.Head
        if loss == "full":
            self.head = full_softmax(data.counts, dimensions)
        else:
            sampler = torch_ops.InBatchSampler(data.counts, extra=torch_ops.UniformSampler(classes))
            self.head = SAMPLED_HEADS[loss](
                dimensions, classes, sampler=sampler, num_negatives=negatives, sparse=True
            )
        self.items = nn.Embedding(classes, dimensions, sparse=self.head.sparse)
        self.items.weight = self.head.weight
        buckets = torch_ops.BatchBucketize.from_quantiles(data.gaps[data.periods == TRAINING, None], 16)
        self.gaps = torch_ops.BucketEmbedding(buckets, dimensions)
        self.gru = torch_ops.GRU(dimensions, dimensions, batch_first=True)

    def read(self, data: Histories, positions: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The user's state after each of the (windows, steps) events, and after each window's last."""
        inputs = self.items(data.items[positions]) + self.gaps(data.gaps[positions, None])[:, :, 0]
        return self.gru(inputs, lengths=lengths)

    def forward(self, data: Histories, starts: Tensor, lengths: Tensor) -> Tensor:
        positions, is_event = unroll(starts, lengths)
        states = self.read(data, positions, lengths)[0]
        targets = data.items[positions + 1].masked_fill(~is_event, self.head.ignore_index)
        return self.head(states, targets, exclude=data.items_up_to(positions, self.history))

    @torch.no_grad()
    def rank(self, data: Histories, starts: Tensor, lengths: Tensor, seen: Tensor) -> Tensor:
        """Where the item that follows each window stands among the recommendations, from 0."""
        _, last = self.read(data, unroll(starts, lengths)[0], lengths)
        return self.head.rank(last[0], data.items[starts + lengths], exclude=seen)


def rank_by_popularity(data: Histories, starts: Tensor, lengths: Tensor, seen: Tensor) -> Tensor:
    head = full_softmax(data.counts, 1)  # For an input of zero, only its bias counts.
    return head.rank(torch.zeros(len(starts), 1), data.items[starts + lengths], exclude=seen)


def metrics(ranks: Tensor) -> Tensor:
    """The values of METRICS."""
    is_shown = ranks < TOP
    return torch.stack([is_shown.double(), is_shown / (ranks + 2).log2(), 1 / (ranks + 1)]).mean(1)


def evaluate(rank: Callable[..., Tensor], data: Histories, period: int, steps: int, history: int) -> Tensor:
    parts = []
    for starts, lengths in zip(*(part.split(1024) for part in data.held_out_windows(period, steps))):
        seen = data.items_up_to(starts + lengths - 1, history)
        ranks = rank(data, starts, lengths, seen).double()
        # `rank` never excludes the target, but it would not have been recommended.
        ranks[(seen == data.items[starts + lengths, None]).any(1)] = math.inf
        parts.append(ranks)
    return metrics(torch.cat(parts))


def unroll(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The positions of the windows' events, padded with 0, and which are not padding."""
    steps = torch.arange(int(lengths.max()))
    is_event = steps < lengths[:, None]
    return (starts[:, None] + steps) * is_event, is_event


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, *batch: Any) -> None:
    optimizer.zero_grad()
    model(*batch).backward()
    optim.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


class Setting(NamedTuple):
    loss: str
    seed: int
    lr: float
    history: int


def build(data: Histories, setting: Setting, options: argparse.Namespace) -> Recommender:
    torch.manual_seed(setting.seed)
    return Recommender(data, setting.loss, options.dimensions, options.negatives, setting.history)


def train(
    data: Histories, setting: Setting, options: argparse.Namespace, saved: dict[str, Any]
) -> dict[str, Any]:
    """Goes on from the setting's run in `saved`, if there is one, and updates that after each epoch."""
    model, title = build(data, setting, options), TITLES[setting.loss]
    optimizer = optim.AdamW(model.parameters(), lr=setting.lr)
    run = saved.setdefault(repr(setting), {"epochs": 0, "seconds": 0.0, "best_score": -1.0})
    if run["epochs"]:
        model.load_state_dict(run["model"])
        optimizer.load_state_dict(run["optimizer"])
        print(f"Resuming the {title} after epoch {run['epochs']}")
    starts, lengths = data.training_windows(options.steps)
    for epoch in range(run["epochs"] + 1, options.epochs + 1):
        torch.manual_seed(1000 * setting.seed + epoch)  # So that a resumed run equals one that never stopped.
        began, batches = time.perf_counter(), torch.randperm(len(starts)).split(options.batch_size)
        for batch in tqdm(batches, f"{title}, epoch {epoch}", leave=False, disable=None):
            train_step(model, optimizer, data, starts[batch], lengths[batch])
        run["seconds"] += time.perf_counter() - began
        run.update(epochs=epoch, model=model.state_dict(), optimizer=optimizer.state_dict())
        score = float(evaluate(model.rank, data, VALIDATION, options.steps, setting.history)[NDCG])
        if score > run["best_score"]:
            run.update(best_score=score, best_epoch=epoch, best_model=copy.deepcopy(run["model"]))
        if options.checkpoint:
            torch.save(saved, partial := Path(f"{options.checkpoint}.partial"))
            partial.replace(options.checkpoint)
    return run


def tune_and_test(data: Histories, loss: str, options: argparse.Namespace, saved: dict[str, Any]) -> None:
    """The first seed picks the rate and history, and each seed its epoch, by NDCG on the validation period."""
    first_seed, *other_seeds = options.seed
    settings = [
        Setting(loss, first_seed, *values) for values in itertools.product(options.lr, options.history)
    ]
    runs = {setting: train(data, setting, options, saved) for setting in settings}
    best = max(settings, key=lambda setting: runs[setting]["best_score"])
    chosen = [runs[best], *(train(data, best._replace(seed=seed), options, saved) for seed in other_seeds)]
    model, results = build(data, best, options), []
    for run in chosen:
        model.load_state_dict(run["best_model"])
        results.append(evaluate(model.rank, data, TEST, options.steps, best.history))
    epochs = ", ".join(str(run["best_epoch"]) for run in chosen)
    seconds = sum(run["seconds"] / run["epochs"] for run in chosen) / len(chosen)
    note = f"  lr {best.lr:g}, history {best.history}, epoch {epochs}; {seconds:.1f} s an epoch"
    report(TITLES[loss], torch.stack(results), note)


def load_checkpoint(path: Path | None, fresh: dict[str, Any]) -> dict[str, Any]:
    if path is None or not path.exists():
        return fresh
    saved = torch.load(path, weights_only=True) if zipfile.is_zipfile(path) else None
    if not isinstance(saved, dict) or any(saved.get(key) != value for key, value in fresh.items()):
        raise SystemExit(f"error: {path} is not a checkpoint for this catalogue and these --dimensions")
    return saved


def report(name: str, results: Tensor, note: str = "") -> None:
    """`results` has a row of METRICS for each seed."""
    cells = [
        f"{metric} {values.mean():.4f}" + (f" +-{values.std():.4f}" if len(values) > 1 else "")
        for metric, values in zip(METRICS, results.T)
    ]
    print(f"{name:16} {'  '.join(cells)}{note}", flush=True)


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, help="a log of events; by default, grocery purchases")
    for column in COLUMNS:
        parser.add_argument(f"--{column}", default=column, help=f"the name of the {column} column")
    parser.add_argument("--time-format", help="as for strptime, if the dates are ambiguous")
    Layout.add_options(parser)
    parser.add_argument(
        "--loss", nargs="+", choices=list(TITLES), default=["sampled", "full"], help="the heads"
    )
    parser.add_argument("--checkpoint", type=Path, help="saved after each epoch, and resumed if it exists")
    parser.add_argument("--test-share", type=float, default=0.1, help="the latest events, kept for testing")
    parser.add_argument("--validation-share", type=float, default=0.05, help="the events before those")
    parser.add_argument("--min-count", type=int, default=5, help="rarer items are left out")
    parser.add_argument("--dimensions", type=int, default=64)
    parser.add_argument("--steps", type=int, default=16, help="events in a window")
    parser.add_argument("--batch-size", type=int, default=64, help="windows in a batch")
    parser.add_argument("--negatives", type=int, default=2048, help="uniform ones, besides the batch's items")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, nargs="+", default=[0.01], help="the rates to try")
    parser.add_argument(
        "--history", type=int, nargs="+", default=[0, 16], help="how many latest items to exclude"
    )
    parser.add_argument("--seed", type=int, nargs="+", default=[0], help="with several, results are averaged")
    options = parser.parse_args(arguments)
    for name in ("min_count", "dimensions", "steps", "batch_size", "negatives", "epochs"):
        if getattr(options, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if not all(0 < rate < math.inf for rate in options.lr):
        parser.error("--lr must be positive")
    if min(options.history) < 0:
        parser.error("--history must not be negative")
    if not 0 < options.test_share < options.test_share + options.validation_share < 1:
        parser.error("--test-share and --validation-share must be positive, and add up to less than 1")
    if options.checkpoint and not options.checkpoint.parent.is_dir():
        parser.error(f"--checkpoint: there is no folder {options.checkpoint.parent}")
    return options


def main() -> None:
    options = parse_options()
    columns = [getattr(options, column) for column in COLUMNS]
    try:
        log = (
            read_log(options.csv, columns, options.time_format, Layout.from_options(options))
            if options.csv
            else complete_journey()
        )
        data = Histories.split(log, options.validation_share, options.test_share, options.min_count)
    except TableError as error:
        raise SystemExit(f"error: {error}") from error
    saved = load_checkpoint(
        options.checkpoint, {"catalogue": data.catalogue, "dimensions": options.dimensions}
    )

    tested = len(data.held_out_windows(TEST, options.steps)[0])
    print(f"{len(data.catalogue):,} items, {len(data.items):,} events, {tested:,} of them tested")
    popularity = functools.partial(evaluate, rank_by_popularity, data)
    history = max(
        options.history, key=lambda history: float(popularity(VALIDATION, options.steps, history)[NDCG])
    )
    report("most popular", popularity(TEST, options.steps, history)[None], f"  history {history}")
    for loss in options.loss:
        tune_and_test(data, loss, options, saved)


if __name__ == "__main__":
    main()
