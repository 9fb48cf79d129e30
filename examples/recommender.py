"""Predicts a user's next item with a GRU, and compares the sampled softmax with the full one."""

import argparse
import math
import time
import zipfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from interactions import COLUMNS, Histories, complete_journey, read_log
from tables import Layout, TableError
from torch import Tensor, nn
from tqdm import tqdm

import torch_ops
from torch_ops import optim

TOP = 10
RATES = {"sampled": 1e-2, "full": 5e-3}  # A row moves only when it is sampled, so it takes longer strides.


class Recommender(nn.Module):
    def __init__(self, data: Histories, dimensions: int, negatives: int, loss: str) -> None:
        super().__init__()
        classes, self.loss = len(data.catalogue), loss
        sampler = torch_ops.InBatchSampler(data.counts, extra=torch_ops.UniformSampler(classes))
        self.head = torch_ops.SampledSoftmax(
            dimensions, classes, sampler=sampler, num_negatives=negatives, sparse=loss == "sampled"
        )
        self.items = nn.Embedding(classes, dimensions, sparse=loss == "sampled")
        self.items.weight = self.head.weight
        buckets = torch_ops.BatchBucketize.from_quantiles(data.gaps[~data.is_test, None], 16)
        self.gaps = torch_ops.BucketEmbedding(buckets, dimensions)
        self.gru = torch_ops.GRU(dimensions, dimensions, batch_first=True)

    def read(self, data: Histories, positions: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The user's state after each of the (windows, steps) events, and after each window's last."""
        inputs = self.items(data.items[positions]) + self.gaps(data.gaps[positions, None])[:, :, 0]
        return self.gru(inputs, lengths=lengths)

    def forward(self, data: Histories, starts: Tensor, lengths: Tensor) -> Tensor:
        positions, is_event = unroll(starts, lengths)
        states, targets = (
            self.read(data, positions, lengths)[0][is_event],
            data.items[positions[is_event] + 1],
        )
        head = self.head
        if self.loss == "full":
            return head.nll(states, targets).mean()
        # `head(states, targets)` would do, but a user's other items would count against that user's taste.
        candidates = head.sampler.candidates(targets, head.num_negatives)
        windows = is_event.nonzero()[:, 0]
        mask = F.pad(windows[:, None] != windows, (0, head.num_negatives), value=True)
        return torch_ops.sampled_softmax_loss(
            states, targets, head.weight, head.bias, candidates._replace(mask=mask), sparse=True
        )

    @torch.no_grad()
    def recommend(self, data: Histories, starts: Tensor, lengths: Tensor) -> Tensor:
        _, last = self.read(data, unroll(starts, lengths)[0], lengths)
        return self.head.topk(last[0], min(TOP, len(data.catalogue)))[1]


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


def train(data: Histories, loss: str, options: argparse.Namespace, saved: dict[str, Any]) -> Recommender:
    """Goes on from `saved[loss]`, if it exists, and updates it after each epoch."""
    torch.manual_seed(options.seed)
    model = Recommender(data, options.dimensions, options.negatives, loss)
    optimizer = optim.AdamW(model.parameters(), lr=(rate := options.lr or RATES[loss]))
    run = saved.setdefault(loss, {"epochs": 0, "seconds": 0.0})
    if run["epochs"]:
        model.load_state_dict(run["model"])
        optimizer.load_state_dict(run["optimizer"])
        optimizer.param_groups[0]["lr"] = rate
        print(f"Resuming the {loss} softmax after epoch {run['epochs']}")
    starts, lengths = data.training_windows(options.steps)
    for epoch in range(run["epochs"] + 1, options.epochs + 1):
        torch.manual_seed(options.seed + epoch)  # So that a resumed run equals one that never stopped.
        began, batches = time.perf_counter(), torch.randperm(len(starts)).split(options.batch_size)
        for batch in tqdm(batches, f"{loss} softmax, epoch {epoch}", leave=False, disable=None):
            train_step(model, optimizer, data, starts[batch], lengths[batch])
        run["seconds"] += time.perf_counter() - began
        run.update(epochs=epoch, model=model.state_dict(), optimizer=optimizer.state_dict())
        if options.checkpoint:
            torch.save(saved, partial := Path(f"{options.checkpoint}.partial"))
            partial.replace(options.checkpoint)
    return model.eval()


def load_checkpoint(path: Path | None, fresh: dict[str, Any]) -> dict[str, Any]:
    if path is None or not path.exists():
        return fresh
    saved = torch.load(path, weights_only=True) if zipfile.is_zipfile(path) else None
    if not isinstance(saved, dict) or any(saved.get(key) != value for key, value in fresh.items()):
        raise SystemExit(f"error: {path} is not a checkpoint for this catalogue and these --dimensions")
    return saved


def report(name: str, recommended: Tensor, targets: Tensor, note: str = "") -> None:
    ranks = (recommended == targets[:, None]).nonzero()[:, 1].double()
    recall, ndcg = len(ranks) / len(targets), (1 / (ranks + 2).log2()).sum() / len(targets)
    print(f"{name:16} recall@{TOP} {recall:.4f}  NDCG@{TOP} {ndcg:.4f}{note}", flush=True)


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, help="a log of events; by default, grocery purchases")
    for column in COLUMNS:
        parser.add_argument(f"--{column}", default=column, help=f"the name of the {column} column")
    parser.add_argument("--time-format", help="as for strptime, if the dates are ambiguous")
    Layout.add_options(parser)
    parser.add_argument("--loss", nargs="+", choices=["sampled", "full"], default=["sampled", "full"])
    parser.add_argument("--checkpoint", type=Path, help="saved after each epoch, and resumed if it exists")
    parser.add_argument("--test-share", type=float, default=0.1, help="the latest events, kept for testing")
    parser.add_argument("--min-count", type=int, default=5, help="rarer items are left out")
    parser.add_argument("--dimensions", type=int, default=64)
    parser.add_argument("--steps", type=int, default=16, help="events in a window")
    parser.add_argument("--batch-size", type=int, default=64, help="windows in a batch")
    parser.add_argument("--negatives", type=int, default=2048, help="uniform ones, besides the batch's items")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, help=f"by default {RATES}")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    for name in ("min_count", "dimensions", "steps", "batch_size", "negatives", "epochs", "lr"):
        if (value := getattr(options, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if not 0 < options.test_share < 1:
        parser.error("--test-share must be between 0 and 1")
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
        data = Histories.split(log, options.test_share, options.min_count)
    except TableError as error:
        raise SystemExit(f"error: {error}") from error
    saved = load_checkpoint(
        options.checkpoint, {"catalogue": data.catalogue, "dimensions": options.dimensions}
    )

    starts, lengths = data.test_windows(options.steps)
    targets = data.items[starts + lengths]
    print(f"{len(data.catalogue):,} items, {len(data.items):,} events, {len(targets):,} of them tested")
    report("most popular", data.counts.argsort(descending=True, stable=True)[:TOP], targets)
    for loss in options.loss:
        model = train(data, loss, options, saved)
        lists = [model.recommend(data, *batch) for batch in zip(starts.split(1024), lengths.split(1024))]
        report(f"{loss} softmax", torch.cat(lists), targets, f"  trained in {saved[loss]['seconds']:.1f} s")


if __name__ == "__main__":
    main()
