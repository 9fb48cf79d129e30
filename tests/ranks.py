"""Runs a function on real processes, joined by Gloo over loopback."""

import datetime
import multiprocessing
import os
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.testing import assert_close

import torch_ops

# Ranks are forked from one process that has done the slow imports, so a new group takes a fraction of a second.
multiprocessing.set_forkserver_preload(
    [
        __name__,
        "tests.distributed_models",
        "torch_ops.distributed",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
    ]
)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
each_size = pytest.mark.parametrize("size", [2, 3])


def run_rank(rank, size, folder, function, args, timeout=600):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store, timeout = dist.FileStore(f"{folder}/store", size), datetime.timedelta(seconds=timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    function(init_device_mesh("cpu", (size,)), *args)
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(size, function, *args):
    """Calls `function(mesh, *args)` on `size` ranks that are seeded alike, and raises the first failure."""
    torch_ops.backend()  # Builds here, so that no rank waits for the compiler.
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            run_rank, (size, folder, function, args), size, start_method="forkserver"
        )


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def whole_gradient(parameter):
    grad = parameter.grad
    if grad is None or not grad.is_sparse:
        return whole(grad)
    grad = grad.to_dense()
    if isinstance(parameter, DTensor):
        dist.all_reduce(grad)
    return grad


def assert_same_state(model, expected, **tolerances):
    state = {name: whole(tensor) for name, tensor in model.state_dict().items()}
    assert_close(state, expected.state_dict(), **tolerances)


def assert_same_on_all_ranks(tensors):
    for tensor in tensors:
        dist.broadcast(first := tensor.detach().clone(), 0)
        assert torch.equal(tensor, first)
