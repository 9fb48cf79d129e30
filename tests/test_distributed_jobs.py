"""Whole jobs: checkpoints, ranks that fail, traffic and memory, and the example under `torchrun`."""

import copy
import datetime
import functools
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import torch_ops
from benchmarks import bench_distributed as bench
from benchmarks.harness import peak_bytes
from tests.distributed_models import CLASSES, OPTIMIZERS, Model, batch, train
from tests.ranks import LOOPBACK, assert_same_state, on_ranks, run_rank
from torch_ops.distributed import data_parallel, shard_rows

ROOT = Path(__file__).parent.parent
JOBS = [("tree", False, OPTIMIZERS[0]), ("nce", True, OPTIMIZERS[1]), ("cosine", False, OPTIMIZERS[2])]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's counters")


def save(model, optimizer, folder):
    dcp.save(state_of(model, optimizer), checkpoint_id=folder)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))


def load(model, optimizer, folder):
    dcp.load(state := state_of(model, optimizer), checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def train_on_from_checkpoint(mesh, folder, stage):
    for kind, tied, make_optimizer in JOBS:
        torch.manual_seed(stage + 1)  # Another tree and sampler than the saved ones.
        model = data_parallel(shard_rows(Model(kind, tied=tied, device="meta"), mesh))
        optimizer = make_optimizer(model.parameters())
        load(model, optimizer, folder / f"{kind}{stage}")
        train(model, optimizer, range(2 * stage + 1, 2 * stage + 3))
        save(model, optimizer, folder / f"{kind}{stage + 1}")


def test_checkpoints_load_at_any_world_size(tmp_path):
    """From one process to two, to three, and back to an unsharded model."""
    runs = []
    for kind, tied, make_optimizer in JOBS:
        model = Model(kind, tied=tied)
        train(model, optimizer := make_optimizer(model.parameters()), [0], ranks=1)
        save(model, optimizer, tmp_path / f"{kind}0")
        train(model, optimizer, [1, 2], ranks=2)
        train(model, optimizer, [3, 4], ranks=3)
        runs.append((model, optimizer))
    for stage, size in enumerate([2, 3]):
        on_ranks(size, train_on_from_checkpoint, tmp_path, stage)
    for (kind, tied, make_optimizer), (expected, expected_optimizer) in zip(JOBS, runs):
        model = Model(kind, tied=tied)
        load(model, optimizer := make_optimizer(model.parameters()), tmp_path / f"{kind}2")
        assert_same_state(model, expected)
        assert_close(optimizer.state_dict()["state"], expected_optimizer.state_dict()["state"])


def fail_after_a_checkpoint(mesh, folder, is_sharded, failure):
    model = Model("nce", dense_layer=False)
    model = data_parallel(shard_rows(model, mesh) if is_sharded else model)
    train(model, optimizer := OPTIMIZERS[0](model.parameters()), [0])
    save(model, optimizer, folder / "checkpoint")
    ids, target = batch(3, rank := dist.get_rank())
    if rank == 1 and failure == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 1 and failure == "stalls":
        signal.pause()
    if failure == "stalls":
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=1))
    try:
        model(ids, target + CLASSES * (rank == 1)).backward()
    except Exception as error:
        (folder / f"error{rank}").write_text(type(error).__name__)
        os._exit(1)


@pytest.mark.parametrize("is_sharded", [False, True], ids=["replicated", "sharded"])
@pytest.mark.parametrize(("failure", "size"), [("bad input", 3), ("dies", 3), ("stalls", 2)])
def test_a_failing_rank_ends_the_job(tmp_path, is_sharded, failure, size):
    """No launcher steps in here: each of the other ranks must notice by itself."""
    expected = Model("nce", dense_layer=False)
    loaded = copy.deepcopy(expected)
    train(expected, OPTIMIZERS[0](expected.parameters()), [0], ranks=size)
    job = size, tmp_path, fail_after_a_checkpoint, (tmp_path, is_sharded, failure)
    context = multiprocessing.get_context("forkserver")
    ranks = [context.Process(target=run_rank, args=(rank, *job)) for rank in range(size)]
    try:
        for process in ranks:
            process.start()
        for process in ranks[::2] if failure == "stalls" else ranks:
            process.join(400)
            assert process.exitcode
    finally:
        for process in ranks:
            process.kill()
    for rank in range(0, size, 2):
        assert (tmp_path / f"error{rank}").read_text() in ("RuntimeError", "DistBackendError")
    if failure == "bad input":
        assert (tmp_path / "error1").read_text() == "IndexError"
    load(loaded, OPTIMIZERS[0](loaded.parameters()), tmp_path / "checkpoint")
    assert_same_state(loaded, expected)


def check_traffic(mesh):
    def bytes_per_step(kind, classes, wrap):
        """Summed over the ranks: the bytes that a step sends, and the rows that it touches."""
        inputs = torch.randn(64, 16), torch.arange(64) * (classes // 64) + dist.get_rank()
        head = bench.make_head(kind, 16, classes)
        if kind != "tree":
            head.sampler = torch_ops.UnigramSampler(torch.ones(classes))
        head(*inputs).backward()
        rows = head.weight.grad._nnz()
        sent = bench.bytes_per_step(lambda: data_parallel(wrap(head)), inputs)
        dist.all_reduce(totals := torch.tensor([sent, rows]))
        return totals.tolist()

    for kind in ("tree", "nce K=256 shared"):
        for wrap in (lambda head: head, lambda head: shard_rows(head, mesh)):
            for classes in (100_000, 1_000_000):
                sent, rows = bytes_per_step(kind, classes, wrap)
                assert 0.8 < sent / (rows * (4 * 17 + 16)) < 1.2  # 17 floats and up to two ids a row


def check_memory(mesh):
    classes, features = 400_001, 128
    input, target = torch.randn(32, features), torch.randint(100, (32,))

    def build_train_and_evaluate(classes):
        head = shard_rows(bench.make_head("nce K=20", features, classes, device="meta"), mesh)
        step = bench.Step(head, (input, target))
        step()
        torch_ops.optim.clip_grad_norm_(head.parameters(), 1.0)
        with torch.no_grad():
            head.nll(input, target), head.topk(input, 5)

    build_train_and_evaluate(100)
    share = 2 * 4 * classes * (features + 1) / mesh.size()
    assert 0.9 * share < peak_bytes(lambda: build_train_and_evaluate(classes)) < 1.2 * share


@on_linux
@pytest.mark.parametrize("check", [check_traffic, check_memory])
def test_cost_follows_the_rows_touched_and_held(check):
    on_ranks(2, check)


def die_once(mesh, folder):
    if not (folder / "died").exists():
        dist.barrier()
        (folder / "died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    (folder / "finished").touch()


def test_the_benchmark_outlives_a_crash(tmp_path, capsys):
    bench.run_job_that_may_crash("the row", functools.partial(die_once, folder=tmp_path))
    assert "the row: a rank died of SIGKILL" in capsys.readouterr().out and (tmp_path / "finished").exists()


JOB_THAT_KEEPS_ITS_OBJECTS = """
import atexit, pathlib, torch, torch.distributed as dist, torch_ops
def count_threads():
    print(sum("gloo" in path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")))
atexit.register(count_threads)
from torch_ops.distributed import data_parallel, shard_rows
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
layers = torch.nn.Sequential(shard_rows(torch.nn.Embedding(9, 2, sparse=True), mesh), torch.nn.Linear(2, 1))
model = data_parallel(layers)
model(torch.tensor([1])).sum().backward()
count_threads()
dist.destroy_process_group()
"""


@on_linux
def test_gloos_threads_end_before_python_does():
    command = [sys.executable, "-c", JOB_THAT_KEEPS_ITS_OBJECTS]
    during, at_exit = subprocess.check_output(command, env=os.environ | LOOPBACK, cwd=ROOT, text=True).split()
    assert int(during) > 0 and int(at_exit) == 0


def test_example_resumes_sharded_under_torchrun(tmp_path):
    def torchrun(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        command += [
            "--nproc-per-node=2",
            ROOT / "examples/distributed_training.py",
            "--items=1001",
            "--batch=256",
        ]
        environment = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
        command += ["--every=30", "--checkpoints", tmp_path, *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        return {
            int(step): float(recall) for step, recall in re.findall(r"step +(\d+) .* (\S+)", result.stdout)
        }

    torch_ops.backend()
    first = torchrun("--steps=30")
    (tmp_path / "step-40").mkdir()  # A save that was cut short.
    second = torchrun("--steps=60", "--shard")
    assert list(first) == [30] and list(second) == [60]
    assert 0.3 < first[30] < second[60]
