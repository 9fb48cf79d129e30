"""`EmbeddingBags` against FBGEMM's batched tables, and against `nn.Embedding` and `nn.EmbeddingBag`."""

import importlib.util
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_ops import EmbeddingBags, optim

from .harness import Call, Settings, compare, medians, peak_bytes, report_at_most, wanted

ONE_EACH = [1] * 26
MLPERF = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
RATE = 0.01


class Problem(NamedTuple):
    examples: int
    width: int
    bag_sizes: list[int]
    rows: int = 100_000  # in each table

    def __str__(self) -> str:
        rows = "" if self.rows == 100_000 else f", {self.rows:,} rows"
        return f"{self.examples}x{self.width}x{sum(self.bag_sizes)}{rows}"

    def batches(self) -> list[list[Tensor]]:
        """Several, so that the caches do not learn one. Each has log-uniform ids (N, size) for every column."""

        def draw(size: int) -> Tensor:
            points = torch.rand(self.examples, size, dtype=torch.float64) * math.log1p(self.rows)
            return points.expm1().long().to(Settings.device)

        return [[draw(size) for size in self.bag_sizes] for _ in range(16)]


class Tables(NamedTuple):
    """A contender: its forward pass on the next batch as (N, F * D), and what follows backward in a step."""

    forward: Callable[[], Tensor]
    update: Call = lambda: None

    def step(self, upstream: Tensor) -> None:
        output = self.forward()
        output.backward(upstream.view(output.shape))
        self.update()


def updater(parameters: Iterator[nn.Parameter], clips: bool = False) -> Call:
    tables = list(parameters)
    optimizer = optim.Adagrad(tables, lr=RATE, rowwise=True)

    def update() -> None:
        if clips:
            optim.clip_grad_norm_(tables, 1.0)
        optimizer.step()
        for table in tables:
            table.grad = None

    return update


def our_tables(
    problem: Problem, bags: EmbeddingBags, batches: list[list[Tensor]], clips: bool = False
) -> Tables:
    if max(problem.bag_sizes) == 1:
        inputs: list[tuple[Tensor, ...]] = [(torch.cat(batch, 1),) for batch in batches]
    else:
        lengths = torch.tensor(problem.bag_sizes, device=Settings.device).repeat(problem.examples, 1)
        inputs = [(torch.cat(batch, 1).flatten(), lengths) for batch in batches]
    stream = itertools.cycle(inputs)
    return Tables(lambda: bags(*next(stream)), updater(bags.parameters(), clips))


def looped_tables(bags: EmbeddingBags, batches: list[list[Tensor]]) -> Tables:
    """A loop over `nn.EmbeddingBag`s, with this library's optimizer."""
    weights = bags.weight.detach().clone().split(bags.num_embeddings)
    layers = nn.ModuleList(
        nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum", sparse=True) for weight in weights
    )
    stream = itertools.cycle(batches)
    return Tables(
        lambda: torch.cat([layer(ids) for layer, ids in zip(layers, next(stream))], 1),
        updater(layers.parameters()),
    )


def fbgemm_tables(problem: Problem, bags: EmbeddingBags, batches: list[list[Tensor]]) -> Tables:
    """It takes ids column by column, and updates inside the backward pass."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        training: Any = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    is_cpu = Settings.device == "cpu"
    place = training.EmbeddingLocation.HOST if is_cpu else training.EmbeddingLocation.DEVICE
    device = training.ComputeDevice.CPU if is_cpu else training.ComputeDevice.CUDA
    layer = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(problem.rows, problem.width, place, device)] * len(problem.bag_sizes),
        optimizer=training.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=RATE,
        eps=1e-10,
    )
    for table, weight in zip(layer.split_embedding_weights(), bags.weight.detach().split(problem.rows)):
        table.copy_(weight)
    lengths = torch.tensor(problem.bag_sizes, device=Settings.device).repeat_interleave(problem.examples)
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    stream = itertools.cycle([torch.cat([ids.flatten() for ids in batch]) for batch in batches])
    return Tables(lambda: layer(next(stream), offsets))


def make_bags(problem: Problem) -> EmbeddingBags:
    sizes = [problem.rows] * len(problem.bag_sizes)
    return EmbeddingBags(sizes, problem.width, sparse=True, device=Settings.device, dtype=Settings.dtype)


def time_columns(problem: Problem, target: float | None) -> None:
    if not any(wanted(f"{kind} {problem}") for kind in ("step", "inference", "clipping", "memory")):
        return
    bags, batches = make_bags(problem), problem.batches()
    has_fbgemm = Settings.dtype == torch.float32 and importlib.util.find_spec("fbgemm_gpu") is not None
    ours = our_tables(problem, bags, batches)
    name = "FBGEMM" if has_fbgemm else "EmbeddingBag"
    theirs = fbgemm_tables(problem, bags, batches) if has_fbgemm else looped_tables(bags, batches)
    upstream = torch.randn(problem.examples, len(problem.bag_sizes), problem.width).to(bags.weight)
    for tables in (ours, theirs):
        tables.step(upstream)
    with torch.no_grad():
        actual, expected = ours.forward().flatten(1).float(), theirs.forward().float()
    assert (actual - expected).norm() <= (1e-4 if bags.weight.element_size() > 2 else 0.1) * expected.norm()

    target = target if has_fbgemm else None
    compare(f"step {problem}", lambda: ours.step(upstream), {name: lambda: theirs.step(upstream)}, target)
    with torch.no_grad():
        compare(f"inference {problem}", ours.forward, {name: theirs.forward}, target and 1)
    if wanted(name := f"clipping {problem}"):
        clipped = our_tables(problem, bags, batches, clips=True)
        times = medians({"with": lambda: clipped.step(upstream), "without": lambda: ours.step(upstream)})
        report_at_most(f"{name}, over a step", times["with"] / times["without"], 1.2)
    if wanted(name := f"memory {problem}") and upstream.nbytes > 2**20:
        extra = peak_bytes(lambda: ours.forward().backward(upstream))
        assert bags.weight.grad is not None
        needed = upstream.nbytes + bags.weight.grad.coalesce().values().nbytes
        report_at_most(f"{name}, over output and gradient", extra / needed, 1.5)


def time_one_table(problem: Problem) -> None:
    if not any(wanted(f"one table {kind} {problem}") for kind in ("step", "inference")):
        return
    bags, batches = make_bags(problem), problem.batches()
    ours = our_tables(problem, bags, batches)
    embedding = nn.Embedding.from_pretrained(bags.weight.detach().clone(), freeze=False, sparse=True)
    stream = itertools.cycle([ids for (ids,) in batches])
    theirs = Tables(lambda: embedding(next(stream)), updater(embedding.parameters()))
    upstream = torch.randn(problem.examples, 1, problem.width).to(bags.weight)
    with torch.no_grad():
        assert torch.equal(ours.forward(), theirs.forward())
        compare(f"one table inference {problem}", ours.forward, {"Embedding": theirs.forward}, 1)
    baselines: dict[str, Call] = {"Embedding": lambda: theirs.step(upstream)}
    compare(f"one table step {problem}", lambda: ours.step(upstream), baselines, 1.5)

    warnings.filterwarnings("ignore", "Sparse invariant checks")  # PyTorch's own optimizer sets that off.
    adagrad = torch.optim.Adagrad(embedding.parameters(), lr=RATE)
    plain = Tables(theirs.forward, lambda: (adagrad.step(), adagrad.zero_grad()))
    baselines = {"torch.optim": lambda: plain.step(upstream)}
    compare(f"one table step {problem}, plain", lambda: ours.step(upstream), baselines, 1.5)


def main() -> None:
    time_columns(Problem(128, 16, ONE_EACH), 2)
    time_columns(Problem(2048, 16, ONE_EACH), 2)
    time_columns(Problem(2048, 64, MLPERF), 1.5)
    time_columns(Problem(2048, 100, MLPERF, rows=30_000), 1.5)
    time_columns(Problem(2048, 16, MLPERF, rows=1_000_000), 1.5)
    for examples, width, rows in ((128, 16, 100_000), (2048, 64, 100_000), (16_384, 128, 2_000_000)):
        time_one_table(Problem(examples, width, [1], rows))
