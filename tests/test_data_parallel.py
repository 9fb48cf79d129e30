"""Every module under plain DDP and FSDP2, and `data_parallel`, against one process."""

import copy
import itertools
import types
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_ops
from tests.distributed_models import (
    CLASSES,
    FEATURES,
    HEADS,
    OPTIMIZERS,
    Model,
    assert_trains_as_one_process,
    batch,
    train,
)
from tests.ranks import assert_same_on_all_ranks, assert_same_state, each_size, on_ranks, whole
from torch_ops import BatchBucketize, BucketEmbedding, optim
from torch_ops._core import private_distributed
from torch_ops.distributed import data_parallel


class OtherModules(nn.Module):
    """All modules that are no heads."""

    def __init__(self, sparse):
        super().__init__()
        bucketize = BatchBucketize([[3.0, 9.5, 15.0], [5.0, 12.0]])
        self.buckets = BucketEmbedding(bucketize, 4, sparse=sparse)
        self.blended = BucketEmbedding(bucketize, 4, interpolate=True, sparse=sparse)
        self.gru = torch_ops.GRU(4, 4, batch_first=True, reset_after=False)
        self.cell, self.unit = torch_ops.GRUCell(4, 12), torch_ops.GRUUnit(4)
        self.nce = torch_ops.paddle.NCE(CLASSES, 4, num_neg_samples=3, is_sparse=sparse)
        self.double()

    def forward(self, ids, target):
        features = torch.stack([ids, target], 1).double()
        hidden = self.gru(self.buckets(features) + self.blended(features))[1][0]
        return self.nce(self.unit(self.cell(hidden), hidden).hidden, ids[:, None]).sum()


def every_module(sparse):
    yield from (Model(kind, sparse) for kind in HEADS)
    yield Model("nce", sparse, tied=True)
    yield OtherModules(sparse)


def check_plain_ddp(mesh):
    for model in every_module(sparse=False):
        assert_trains_as_one_process(model, DistributedDataParallel)
    for options in ({}, dict(gradient_as_bucket_view=True), dict(find_unused_parameters=True)):
        torch.manual_seed(0)
        wrapped = DistributedDataParallel(Model("nce", sparse=True), **options)
        with pytest.raises(RuntimeError, match=r"[sS]parse"):
            wrapped(*batch(0, dist.get_rank())).backward()


def check_fsdp(mesh):
    def wrap(model):
        for child in model.children():
            if not isinstance(child, nn.Embedding) and not is_tied(model):
                fully_shard(child, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def is_tied(model):
        return isinstance(model, Model) and model.head.weight is model.embedding.weight

    for model in every_module(sparse=False):
        assert_trains_as_one_process(model, wrap)

    alone, input = HEADS["nce"](FEATURES, CLASSES), torch.randn(3, FEATURES)
    head = fully_shard(copy.deepcopy(alone), mesh=mesh)
    register_fsdp_forward_method(head, "topk")
    assert_close(head.topk(input, 3), alone.topk(input, 3))
    head.reshard()
    head.reset_parameters()
    assert_close(whole(head.bias), alone.bias)

    buckets = fully_shard(BucketEmbedding(BatchBucketize([[1.0, 2.0], [5.0]]), 4), mesh=mesh)
    buckets.reset_parameters()
    assert whole(buckets.weight).any(1).tolist() == [True, True, True, False, True, True, False]


def check_equals_one_process(mesh):
    models = [*every_module(True), Model("tree", False), Model("tree", dense_layer=False)]
    models.append(Model("negative sampling", tied=True, dense_layer=False))
    for model, make_optimizer in zip(models, itertools.cycle(OPTIMIZERS)):
        keys = list(model.state_dict())
        wrapped = assert_trains_as_one_process(model, data_parallel, make_optimizer)
        assert isinstance(wrapped, DistributedDataParallel) and list(model.state_dict()) == keys
        assert_same_on_all_ranks(model.parameters())
    with torch_ops.use_backend("aten"):
        assert_trains_as_one_process(Model("tree"), data_parallel)


def check_accumulation_and_options(mesh):
    options = [
        {},
        dict(find_unused_parameters=True),
        dict(gradient_as_bucket_view=True),
        dict(device_mesh=mesh),
    ]
    for dense_layer, option in itertools.product((True, False), options):
        model = Model("nce", tied=True, dense_layer=dense_layer)
        assert_trains_as_one_process(model, lambda m, o=option: data_parallel(m, **o), accumulate=3)
    assert_trains_as_one_process(Model("tree"), lambda model: data_parallel(model, static_graph=True))
    half_sparse = Model("nce", tied=True)
    half_sparse.head.sparse = False
    assert_trains_as_one_process(half_sparse, data_parallel)
    assert not half_sparse.head.weight.grad.is_sparse

    wrapped = copy.deepcopy(data_parallel(Model("nce", dense_layer=False)))
    wrapped(*batch(0, dist.get_rank())).backward()
    assert_same_on_all_ranks(parameter.grad.to_dense() for parameter in wrapped.parameters())


class Rows(nn.Module):
    """A table of its own, whose gradient is `values` at `ids`."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(3, 1, dtype=dtype))

    def forward(self, values, how="sparse"):
        ids, factors = torch.tensor([*values], dtype=torch.int64), torch.tensor([*values.values()])

        def total(factors):
            return nn.functional.embedding(ids, self.table, sparse=how != "dense")[:, 0].float() @ factors

        if how == "unused":
            return torch.ones((), requires_grad=True) * 2
        if how == "checkpointed":
            return sum(checkpoint(total, factors.requires_grad_(), use_reentrant=True) / 2 for _ in range(2))
        return types.SimpleNamespace(loss=total(factors)) if how == "hidden" else total(factors)


def check_averages_of_given_rows(mesh):
    def average(*by_rank, dtype=torch.float32, repeats=1):
        model = Rows(dtype)
        wrapped = data_parallel(model, sparse_parameters=[model.table])
        for _ in range(repeats):
            output = wrapped(*by_rank[dist.get_rank()])
            getattr(output, "loss", output).backward()
        if (grad := model.table.grad) is None or not grad.is_sparse:
            return grad if grad is None else grad.flatten().tolist()
        return dict(zip(grad._indices()[0].tolist(), grad._values().flatten().tolist(), strict=True))

    first, second = {0: 2.0}, {0: 4.0, 2: 6.0}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        assert average([first], [second], dtype=dtype) == {0: 3, 2: 3}
    assert average([{1: 2.0}], [{}]) == average([{1: 2.0}], [{}, "unused"]) == {1: 1}
    assert average([{}], [{}]) == {}
    assert average([{}, "unused"], [{}, "unused"]) is None
    assert average([first, "dense"], [second]) == [3, 0, 3]
    assert average([first, "hidden"], [second, "checkpointed"]) == {0: 3, 2: 3}
    assert average([first], [second], repeats=2) == {0: 6, 2: 6}

    model = Rows()
    wrapped = data_parallel(model, sparse_parameters=model.table)
    with wrapped.no_sync():
        wrapped({dist.get_rank(): 1.0}).backward()
    assert model.table.grad._indices().tolist() == [[dist.get_rank()]]
    with pytest.raises(ValueError, match="sparse_parameters"):
        data_parallel(Rows(), sparse_parameters=[model.table])
    with pytest.raises(ValueError, match="meta"):
        data_parallel(Model("nce", device="meta"))
    with pytest.raises(TypeError, match="model"):
        data_parallel(model.table)


def check_ranks_start_from_the_first(mesh):
    torch.manual_seed(dist.get_rank())
    for model in every_module(True):
        assert_same_on_all_ranks(data_parallel(model).state_dict().values())
    with pytest.raises(ValueError, match="same shapes"):
        data_parallel(Model("nce", classes=CLASSES + dist.get_rank()))


def check_join(mesh):
    """Rank r has r + 1 batches."""
    for dense_layer, divides_by_all in itertools.product((True, False), repeat=2):
        torch.manual_seed(0)
        model = Model("tree", dense_layer=dense_layer)
        alone, wrapped = copy.deepcopy(model), data_parallel(model)
        optimizer = optim.SGD(alone.parameters(), lr=0.3)
        for step in range(mesh.size()):
            optimizer.zero_grad()
            for rank in range(step, mesh.size()):
                (alone(*batch(step, rank)) / (mesh.size() - (0 if divides_by_all else step))).backward()
            optim.clip_grad_norm_(alone.parameters(), 1.0)
            optimizer.step()
        with wrapped.join(divides_by_all):
            train(wrapped, optim.SGD(model.parameters(), lr=0.3), range(dist.get_rank() + 1))
        assert_same_state(model, alone)


@each_size
@pytest.mark.parametrize(
    "check",
    [
        check_plain_ddp,
        check_fsdp,
        check_equals_one_process,
        check_accumulation_and_options,
        check_ranks_start_from_the_first,
        check_join,
    ],
)
def test_on_ranks(check, size):
    on_ranks(size, check)


def test_averages_of_given_rows():
    on_ranks(2, check_averages_of_given_rows)


def check_private_names(mesh):
    """What `_core/private_distributed.py` must go on meaning. `check_join` covers `shadow_forward`."""
    torch.manual_seed(dist.get_rank())
    model, order = nn.Linear(2, 1), []
    own_bias = model.bias.clone()
    with private_distributed.ignoring(model, {"bias", ".bias"}):
        assert private_distributed.ignored_by_ddp(model) == {"bias", ".bias"}
        wrapped = DistributedDataParallel(model)
    assert not private_distributed.ignored_by_ddp(model) and model.bias == own_bias
    assert_same_on_all_ranks([model.weight])

    output = wrapped(torch.ones(2))
    assert list(private_distributed.tensors_in({"a": [(1, output)]})) == [output]
    output.register_hook(lambda _: private_distributed.after_this_backward(lambda: order.append("end")))
    model.weight.register_post_accumulate_grad_hook(lambda _: order.append("weight"))
    output.backward()
    assert order == ["weight", "end"]


def test_private_names():
    on_ranks(2, check_private_names)


def check_reducer_goes_before_its_group(mesh):
    group, order = dist.new_group(), []
    wrapped = data_parallel(Model("nce"), process_group=group)
    dist.destroy_process_group(group)
    for name, owner in (("reducer", wrapped.reducer), ("group", group)):
        weakref.finalize(owner, order.append, name)
    del group, owner
    del wrapped
    assert order == ["reducer", "group"]


def test_a_job_cannot_deadlock_as_it_ends():
    on_ranks(2, check_reducer_goes_before_its_group)
