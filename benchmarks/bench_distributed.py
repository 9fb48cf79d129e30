"""A training step on two ranks of this machine: its time, the bytes it sends, and a sharded table's memory."""

import datetime
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, init_device_mesh
from torch.multiprocessing.spawn import ProcessExitedException, start_processes
from torch.nn.parallel import DistributedDataParallel

import torch_ops
from torch_ops import optim
from torch_ops.distributed import data_parallel, shard_rows

from . import plain_losses as plain
from .harness import Call, Settings, _seconds, peak_bytes, report_at_most, wanted

Job = Callable[[DeviceMesh], None]
RANKS, EXAMPLES, FEATURES, CLASSES = 2, 1024, 128, 1_000_000
SHAPES = [(EXAMPLES, FEATURES, CLASSES), (32, 64, 10_000), (777, 50, 123_457)]
# How many negatives each head draws, and whether the batch shares them.
KINDS = {"tree": (0, False), "nce K=20": (20, False), "nce K=256 shared": (256, True)}


def make_head(kind: str, features: int, classes: int, sparse: bool = True, device: str = "") -> Any:
    options: dict[str, Any] = dict(sparse=sparse, device=device or Settings.device, dtype=Settings.dtype)
    if kind == "tree":
        return torch_ops.HierarchicalSigmoid(features, classes, **options)
    count, shared = KINDS[kind]
    sampler = torch_ops.LogUniformSampler(classes)
    return torch_ops.NCE(features, classes, sampler=sampler, num_negatives=count, shared=shared, **options)


class PlainHead(nn.Module):
    """A copy of `head` whose tables are `nn.Embedding`s, so that DDP reduces them as sparse tensors."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.weight, self.bias = (
            nn.Embedding.from_pretrained(table.detach().clone(), freeze=False, sparse=True)
            for table in (head.weight, head.bias[:, None])
        )
        self.draw = None
        if hasattr(head, "sampler"):
            log_q = head.sampler.log_q(torch.arange(head.num_classes, device=Settings.device))
            self.log_counts = (log_q + math.log(head.num_negatives)).to(Settings.dtype)
            self.draw = lambda n: head.sampler.sample((n, head.num_negatives)[head.shared :])

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        tables = self.weight.weight, self.bias.weight
        if self.draw is None:
            return plain.hsigmoid(input, target, *tables, True)
        return plain.sampled("nce", input, target, *tables, self.draw(len(input)), self.log_counts, True)


class Step:
    """Forward, backward with its exchange, and an Adagrad step, on this rank's own batch."""

    def __init__(
        self, model: nn.Module, batch: tuple[Tensor, Tensor], optimizer: Any = optim.Adagrad
    ) -> None:
        self.model, self.batch, self.optimizer = model, batch, optimizer(model.parameters())

    def gradients(self) -> Tensor:
        self.optimizer.zero_grad()
        self.batch[0].grad = None
        loss = self.model(*self.batch)
        loss.backward()
        return loss

    def __call__(self) -> None:
        self.gradients()
        self.optimizer.step()


def make_batch(examples: int, features: int, classes: int) -> tuple[Tensor, Tensor]:
    torch.manual_seed(dist.get_rank())
    problem = plain.Problem.make(examples, features, classes, rows=0)
    return problem.input, problem.target


def medians_in_step(calls: dict[str, Call]) -> dict[str, float]:
    """As `harness.medians`, but the ranks start each call together and agree on when to stop."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    spent, rounds = 0.0, 0
    while rounds < 4 or spent < Settings.seconds:
        for name, call in calls.items():
            dist.barrier()
            dist.all_reduce(
                seconds := torch.tensor(_seconds(call), device=Settings.device), dist.ReduceOp.MAX
            )
            samples[name].append(float(seconds))
            spent += float(seconds)
        rounds += 1
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def compare_in_step(name: str, ours: Call, rival: str, baseline: Call, target: float | None) -> None:
    times = medians_in_step({"ours": ours, rival: baseline})
    ratio = times[rival] / times["ours"]
    verdict = "" if target is None else f"target {target:g}x {'met' if ratio >= target else 'MISSED'}"
    print(
        f"{name:56} {times['ours'] * 1e3:8.2f} ms {rival:>11} {times[rival] * 1e3:8.2f} ms {ratio:7.2f}x  {verdict}"
    )


def step_name(kind: str, shape: tuple[int, int, int]) -> str:
    return f"step {kind} {'x'.join(map(str, shape))}"


def bench_against_sparse_ddp(mesh: DeviceMesh, kind: str, shape: tuple[int, int, int]) -> None:
    batch, head = make_batch(*shape), make_head(kind, *shape[1:])
    ours = Step(data_parallel(head), batch)
    sharded = Step(shard_rows(make_head(kind, *shape[1:], device="meta"), mesh), batch)
    baseline = Step(DistributedDataParallel(PlainHead(head)), batch, torch.optim.Adagrad)
    losses = []
    for step in (ours, baseline):
        torch.manual_seed(dist.get_rank())
        losses.append(step.gradients())
    plain.assert_agree(*losses)
    compare_in_step(step_name(kind, shape), ours, "sparse DDP", baseline, 2 if shape == SHAPES[0] else None)
    compare_in_step("  without the optimizer", ours.gradients, "sparse DDP", baseline.gradients, None)
    compare_in_step("  sharded", sharded, "sparse DDP", baseline, None)


def bench_against_dense_ddp(kind: str) -> None:
    if wanted(name := step_name(kind, SHAPES[0])):
        batch = make_batch(EXAMPLES, FEATURES, CLASSES)
        ours = Step(data_parallel(make_head(kind, FEATURES, CLASSES)), batch)
        dense = DistributedDataParallel(
            make_head(kind, FEATURES, CLASSES, sparse=False), gradient_as_bucket_view=True
        )
        dense.broadcast_buffers = False
        compare_in_step(name, ours, "dense DDP", Step(dense, batch), 20)


def bytes_sent(call: Call) -> int:
    """What this process writes to its sockets during the call, as Linux counts it."""

    def written() -> int:
        dist.barrier()
        return int(Path("/proc/self/io").read_text().partition("wchar:")[2].split()[0])

    before = written()
    call()
    return written() - before


def bytes_per_step(make: Callable[[], nn.Module], batch: tuple[Tensor, Tensor]) -> int:
    step = Step(make(), batch, optim.SGD)
    for _ in range(2):  # DDP settles its buckets.
        step()
    return bytes_sent(step)


def bench_bytes(mesh: DeviceMesh, kind: str, classes: int) -> None:
    if wanted(name := f"bytes {kind} V={classes}") and Settings.device == "cpu" and sys.platform == "linux":
        batch = make_batch(EXAMPLES, FEATURES, classes)
        head = make_head(kind, FEATURES, classes)
        head(*batch).backward()
        rows = head.weight.grad._nnz()
        copied = bytes_per_step(lambda: data_parallel(head), batch)
        sharded = bytes_per_step(
            lambda: shard_rows(make_head(kind, FEATURES, classes, device="meta"), mesh), batch
        )
        print(
            f"{name:56} {rows:6} rows touched, data_parallel {copied / 1e6:.2f} MB, sharded {sharded / 1e6:.2f} MB"
        )


def bench_memory(mesh: DeviceMesh, kind: str) -> None:
    if not wanted(name := f"memory {kind}"):
        return
    batch = make_batch(EXAMPLES, FEATURES, CLASSES)

    def build_and_train(classes: int = CLASSES) -> None:
        head = shard_rows(make_head(kind, FEATURES, classes, device="meta"), mesh)
        step = Step(head, (batch[0], batch[1] % classes))
        for _ in range(3):
            step()

    build_and_train(100)  # Loads the code, which is no part of a table.
    half = Settings.dtype.itemsize == 2  # Its state is float32, and includes the rounding error.
    share = CLASSES * (FEATURES + 1) * (10 if half else 2 * Settings.dtype.itemsize) / RANKS
    report_at_most(f"{name}, peak over the share", peak_bytes(build_and_train) / share, 1.2)


def bench_without_sparse_ddp(mesh: DeviceMesh, kind: str) -> None:
    bench_memory(mesh, kind)
    for classes in (CLASSES // 10, CLASSES):
        bench_bytes(mesh, kind, classes)
    bench_against_dense_ddp(kind)


def run_rank(rank: int, folder: str, settings: dict[str, Any], threads: int, job: Job) -> None:
    for name, value in settings.items():
        setattr(Settings, name, value)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if rank:
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    torch.set_num_threads(threads)
    torch.sparse.check_sparse_tensor_invariants.disable()
    if Settings.device == "cuda":
        torch.cuda.set_device(rank)
    backend, timeout = dist.get_default_backend_for_device(Settings.device), datetime.timedelta(minutes=5)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, RANKS, rank)
    job(init_device_mesh(Settings.device, (RANKS,)))
    sys.stdout.flush()
    dist.barrier()
    dist.destroy_process_group()


def run_job(job: Job) -> None:
    settings = {name: getattr(Settings, name) for name in ("device", "dtype", "seconds", "only")}
    threads = max(torch.get_num_threads() // RANKS, 1)
    with tempfile.TemporaryDirectory() as folder:
        start_processes(run_rank, (folder, settings, threads, job), RANKS, start_method="forkserver")


def run_job_that_may_crash(name: str, job: Job, attempts: int = 3) -> None:
    """PyTorch 2.13's sparse all-reduce on Gloo now and then corrupts the heap, so it gets processes of its own."""
    for _ in range(attempts):
        try:
            return run_job(job)
        except ProcessExitedException as error:
            print(f"{name}: a rank died of {error.signal_name} beside sparse DDP", flush=True)


def main() -> None:
    if Settings.device == "cuda" and torch.cuda.device_count() < RANKS:
        print(f"Needs {RANKS} GPUs.")
        return
    multiprocessing.set_forkserver_preload([__name__])
    print(f"{RANKS} ranks on {dist.get_default_backend_for_device(Settings.device)}", flush=True)
    for kind in KINDS:
        run_job(partial(bench_without_sparse_ddp, kind=kind))
        for shape in SHAPES if Settings.device == "cpu" else ():  # NCCL has no sparse tensors.
            if wanted(name := step_name(kind, shape)):
                run_job_that_may_crash(name, partial(bench_against_sparse_ddp, kind=kind, shape=shape))
