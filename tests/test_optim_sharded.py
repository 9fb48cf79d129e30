"""The optimizers on DTensor parameters, against the same run on whole tensors."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.testing import assert_close

from tests.gradients import random_gradient, sparse
from tests.test_optim import MIXED, SETTINGS, ours
from torch_ops import optim
from torch_ops._core.resizing import replace_rows


def build(mesh=None):
    """Shards of uneven size, one that is empty, a replica and a plain tensor."""
    torch.manual_seed(0)
    model = nn.ParameterList(torch.randn(shape) for shape in [(7, 3), (1,), (4, 2), (2,)])
    for index, placement in enumerate([Shard(0), Shard(0), Replicate()] if mesh else []):
        model[index] = nn.Parameter(distribute_tensor(model[index].detach(), mesh, [placement]))
    return model


def local_gradient(param, grad):
    if not hasattr(param, "placements"):
        return grad
    if not grad.is_sparse:
        return distribute_tensor(grad, param.device_mesh, param.placements)
    own = distribute_tensor(torch.arange(len(param)), param.device_mesh, param.placements).to_local()
    kept = torch.isin(grad._indices()[0], own)
    return sparse(grad._indices()[0, kept], grad._values()[kept], torch.empty(param.shape))


def train(model, optimizer):
    torch.manual_seed(1)
    norms = []
    for kind, norm_type in zip(MIXED, [2, 2, "inf", 2, 1, 3]):
        for param in model:
            param.grad = local_gradient(param, random_gradient(torch.empty(param.shape), kind))
        norms.append(optim.clip_grad_norm_(model.parameters(), 1, norm_type))
        optimizer.step()
    optimizer.zero_grad()
    return norms, [param.full_tensor() if hasattr(param, "placements") else param for param in model]


@torch.no_grad()
def resize(param, rows):
    is_sharded = hasattr(param, "placements")
    data = torch.cat([param.full_tensor() if is_sharded else param, torch.ones(rows, 3)])[:rows].clone()
    replace_rows(param, distribute_tensor(data, param.device_mesh, param.placements) if is_sharded else data)


def run_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for rule in SETTINGS:
        whole, model = build(), build(mesh)
        expected, optimizer = ours(rule, whole.parameters()), ours(rule, model.parameters())
        assert_close(train(model, optimizer), train(whole, expected))
        dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder / rule)
        optimizer.load_state_dict(expected.state_dict())  # Whole tensors are sharded on the way in.
        assert_close(train(model, optimizer), train(whole, expected))
        for rows in (12, 3, 8):
            for each in (model, whole):
                resize(each[0], rows)
            assert_close(train(model, optimizer), train(whole, expected))

        loss = model[0].square().sum()
        train(model, optimizer)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    dist.barrier()  # Gloo aborts a process that exits while one of its threads still holds a tensor.
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_two_ranks_equal_one_and_their_checkpoint_loads_on_one(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    for rule in SETTINGS:
        model = build()
        expected, loaded = ours(rule, model.parameters()), ours(rule, model.parameters())
        train(model, expected)
        dcp.load(state := get_optimizer_state_dict(model, loaded), checkpoint_id=tmp_path / rule)
        set_optimizer_state_dict(model, loaded, state)
        assert_close(loaded.state_dict()["state"], expected.state_dict()["state"])
