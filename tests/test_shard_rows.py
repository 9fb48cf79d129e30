"""Sharded heads and embeddings, against the whole ones in one process."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DeviceMesh, DTensor, Shard, init_device_mesh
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
)
from tests.ranks import (
    assert_same_on_all_ranks,
    assert_same_state,
    each_size,
    on_ranks,
    whole,
    whole_gradient,
)
from tests.tree_shapes import chain
from torch_ops import NCE, HierarchicalSigmoid, SampledSoftmax, UnigramSampler
from torch_ops.distributed import data_parallel, shard_rows


def pair(module, mesh, scale=1.0):
    """A sharded module with random parameters, and its whole twin."""
    for parameter in module.parameters():
        parameter.detach().normal_(0, scale)
    return shard_rows(copy.deepcopy(module), mesh), module


def assert_same_results(sharded, alone, call, input, **tolerances):
    """Each rank has its own results and input gradients, and the table the mean of the ranks' gradients."""
    results, state = [], torch.get_rng_state()
    for module in (sharded, alone):
        module.zero_grad()
        leaf = input.clone().requires_grad_(input.is_floating_point() and input.numel() > 0)
        output = call(module, leaf)
        if output.requires_grad:
            (output * torch.randn_like(output)).sum().backward()
        results.append((output, leaf.grad))
        torch.set_rng_state(state)
    assert_close(*results, equal_nan=True, **tolerances)
    for shard, parameter in zip(sharded.parameters(), alone.parameters()):
        if output.requires_grad:
            dist.all_reduce(total := parameter.grad.to_dense().clone())
            assert_close(whole_gradient(shard), total / dist.get_world_size(), **tolerances)
            assert shard.grad.is_sparse == parameter.grad.is_sparse


def check_training(mesh):
    def in_one_call(model):
        return data_parallel(shard_rows(model, mesh))

    def one_by_one(model):
        assert shard_rows(model.head, mesh) is model.head
        shard_rows(model.embedding, mesh)
        return data_parallel(model)

    def head_alone(model):
        shard_rows(model.head, mesh)
        return data_parallel(model)

    def beside_fsdp(model):
        tables = {
            parameter for parameter in shard_rows(model, mesh).parameters() if isinstance(parameter, DTensor)
        }
        return fully_shard(model, mesh=mesh, ignored_params=tables)

    cases = itertools.product(HEADS, (True, False))
    for (kind, sparse), make_optimizer in zip(cases, itertools.cycle(OPTIMIZERS)):
        assert_trains_as_one_process(Model(kind, sparse), in_one_call, make_optimizer)
    for wrap, dense_layer in itertools.product((in_one_call, one_by_one, head_alone), (True, False)):
        model = Model("nce", tied=True, dense_layer=dense_layer)
        assert_trains_as_one_process(model, wrap, accumulate=2)
        assert model.head.weight is model.embedding.weight and model.head.weight.grad.is_sparse
    assert_trains_as_one_process(Model("tree"), head_alone)
    assert_trains_as_one_process(Model("tree"), beside_fsdp)
    half_sparse = Model("nce", tied=True)
    half_sparse.embedding.sparse = False
    assert_trains_as_one_process(half_sparse, in_one_call)
    with torch_ops.use_backend("aten"):
        for kind in ("tree", "cosine"):
            assert_trains_as_one_process(Model(kind), in_one_call)


def check_head(sharded, alone, shape, **tolerances):
    """The ranks differ in every size: examples, targets, k, exclusions and draws."""
    rank, classes, dtype = dist.get_rank(), alone.num_classes, alone.weight.dtype
    with torch.random.fork_rng():
        torch.manual_seed(rank)
        input, weights = torch.randn(*shape, FEATURES).to(dtype), torch.rand(shape)
        target = torch.randint(
            -1, classes, (*shape, 1 + rank) if getattr(alone, "multi_target", False) else shape
        )
        target, exclude = target.masked_fill(target < 0, -100), torch.randint(-1, classes, (*shape, 2 * rank))
        known = target.masked_fill(target == classes - 2, -100)  # One head never draws that class.
        calls = [
            lambda head, x: head.train()(x, known, weights),
            lambda head, x: head.rank(x, target, exclude=exclude if rank else None),
            lambda head, x: head.eval()(x, target, weights),
            lambda head, x: head.nll(x, target),
            lambda head, x: head.nll(x, target).sum() + head.train()(x, known),
            lambda head, x: head(x),
            lambda head, x: head.predict(x),
            lambda head, x: torch.stack(head.topk(x, 5 - 5 * rank % 7, exclude=exclude)),
            lambda head, x: torch.stack(head.topk(x, classes + 1, exclude=torch.tensor([0, -1]))),
        ]
        if hasattr(alone, "sample"):
            calls.append(lambda head, x: head.sample(x, 3 + rank))
        if hasattr(alone, "logits"):
            calls.append(lambda head, x: head.logits(x))
            calls.append(lambda head, x: head.train()(x, known, exclude=exclude))
            calls.append(lambda head, x: head.nll(x, target, exclude=exclude if rank else None))
        for call in calls:
            assert_same_results(sharded, alone, call, input, **tolerances)
    if not isinstance(alone, HierarchicalSigmoid):
        assert_close(sharded.index_vectors().full_tensor(), alone.index_vectors())
        assert_close(sharded.query_vectors(input), alone.query_vectors(input))
        if not alone.normalize and alone.softcap is None:
            assert_close(sharded.to_linear().state_dict(), alone.to_linear().state_dict())


def check_whole_interface(mesh):
    shapes = itertools.cycle([(2, 3), (0,), (), (5,)][dist.get_rank() :] + [(4,)] * dist.get_rank())
    for make, classes in itertools.product(HEADS.values(), (CLASSES, 2)):  # 2 leaves a rank without rows.
        check_head(
            *pair(make(FEATURES, classes, sparse=classes > 2, dtype=torch.float64), mesh), next(shapes)
        )


def check_other_dtypes_and_back_end(mesh):
    target = torch.tensor([1, 22, -100, 7])
    for kind in ("tree", "nce"):
        check_head(
            *pair(HEADS[kind](FEATURES, CLASSES, dtype=torch.bfloat16), mesh), (4,), atol=0.06, rtol=0.03
        )
        with torch_ops.use_backend("aten"):
            for classes in (CLASSES, 2):
                check_head(*pair(HEADS[kind](FEATURES, classes, sparse=True).double(), mesh), (4,))
        sharded, alone = pair(HEADS[kind](FEATURES, CLASSES, sparse=True), mesh)
        input = torch.randn(4, FEATURES).bfloat16()
        input[2] = torch.nan
        with torch.autocast("cpu"):
            for training in (True, False):
                # Under autocast a gradient's factors are rounded to bfloat16, in an order that the shards change.
                step = lambda head, x, t=training: head.train(t)(x, target)  # noqa: E731
                assert_same_results(sharded, alone, step, input, atol=2**-9, rtol=2**-6)
            with torch.inference_mode():
                assert_close(sharded.topk(input, 2), alone.topk(input, 2), equal_nan=True)
        check_head(sharded.double(), alone.double(), (3,))
        check_head(pickle.loads(pickle.dumps(copy.deepcopy(sharded))), alone, (3,))


def check_tree_search(mesh):
    for tree, scale in (
        (torch_ops.Tree.complete(3001), 0.01),
        (torch_ops.Tree.complete(3001), 2),
        (chain(40), 0.3),
    ):
        head = HierarchicalSigmoid(FEATURES, tree.num_classes, tree=tree, dtype=torch.float64)
        sharded, alone = pair(head, mesh, scale)
        input = torch.randn(300, FEATURES, dtype=torch.float64)[100 * dist.get_rank() :]
        assert_close(sharded.topk(input, 7), tuple(alone.log_prob(input).topk(7)))


class ScaledEmbedding(nn.Embedding):
    def forward(self, input):
        return 3 * super().forward(input)


def check_embedding(mesh):
    ids = torch.tensor([[0, 22, 22], [5, 20, 22], [1, 1, 9]])[dist.get_rank() :]
    for options in (dict(padding_idx=-1), dict(padding_idx=5, sparse=True), dict(scale_grad_by_freq=True)):
        for kind in (nn.Embedding, ScaledEmbedding):
            sharded, alone = pair(kind(CLASSES, FEATURES, **options), mesh)
            assert isinstance(sharded, kind)
            for input in (ids, ids.int(), ids[:0], ids[0, :1]):
                assert_same_results(sharded, alone, lambda module, x: module(x), input)
    sharded, alone = pair(nn.Embedding(CLASSES, FEATURES, max_norm=1.0, _freeze=True), mesh)
    assert_same_results(sharded, alone, lambda module, x: module(x), ids)
    assert not sharded.weight.requires_grad

    sharded, alone = pair(NCE(FEATURES, CLASSES, sparse=True), mesh)
    input, target = torch.randn(3, FEATURES), torch.tensor([0, 11, 22])
    for head in (sharded, alone):  # A sparse gradient, a dense one, and a sparse one again add up.
        for training in (True, False, True):
            torch.manual_seed(0)
            head.train(training)(input, target).backward()
    assert_close(sharded.weight.grad.full_tensor(), alone.weight.grad)


def check_embedding_bags(mesh):
    rank = dist.get_rank()
    single = torch.tensor([[0, 17], [4, -1], [-1, 17]])[rank:]
    ids, lengths = (
        torch.tensor([4, 4, 1, 9, -1, 17])[: 6 - 3 * rank],
        torch.tensor([[3, 0], [0, 3]])[: 2 - rank],
    )
    for mode, sparse in itertools.product(("sum", "mean"), (True, False)):
        sharded, alone = pair(torch_ops.EmbeddingBags([5, 18], FEATURES, mode=mode, sparse=sparse), mesh)
        assert_same_results(sharded, alone, lambda bags, x: bags(x), single)
        assert_same_results(
            sharded, alone, lambda bags, x: bags(ids, lengths, x), torch.linspace(1, 2, len(ids))
        )
    with (
        pytest.raises(IndexError, match="column 0")
        if rank == 1
        else pytest.raises(RuntimeError, match="rank 1")
    ):
        sharded(torch.tensor([[4 + (rank == 1), 0]]))
    fresh = whole(shard_rows(torch_ops.EmbeddingBags([500, 2500], 4, device="meta"), mesh).weight).detach()
    assert len(fresh.unique(dim=0)) == 3000 and 0.019 < fresh.std() < 0.021


def check_starting_values(mesh):
    for kind in HEADS:
        alone, model = Model(kind, classes=3001), shard_rows(Model(kind, classes=3001, device="meta"), mesh)
        alone.head.load_state_dict({name: whole(value) for name, value in model.head.state_dict().items()})
        alone.head.reset_parameters()
        for _ in range(2):
            for module, twin in ((model.embedding, alone.embedding), (model.head, alone.head)):
                table = module.weight
                assert table.placements == (Shard(0),) and len(table.to_local()) <= 3001 // mesh.size() + 1
                assert len(whole(table).detach().unique(dim=0)) == len(table)
                assert_close(whole(table).std(), twin.weight.std(), rtol=0.05, atol=0)
            assert_close(whole(model.head.bias), alone.head.bias)
            assert_same_on_all_ranks([*model.buffers(), torch.get_rng_state()])
            for module in (model.embedding, model.head):
                for parameter in module.parameters():
                    parameter.detach().fill_(torch.nan)
                module.reset_parameters()
    tied = shard_rows(Model("softmax", tied=True, device="meta"), mesh)
    assert tied.head.weight is tied.embedding.weight and whole(tied.head.weight).std() > 0.5
    padded = shard_rows(nn.Embedding(7, 3, padding_idx=5, device="meta"), mesh)
    assert whole(padded.weight).any(1).tolist() == [True] * 5 + [False, True]

    torch.manual_seed(0)
    first = Model("tree", dense_layer=False)
    torch.manual_seed(dist.get_rank())
    assert_same_state(shard_rows(Model("tree", dense_layer=False), mesh), first)


def check_resize(mesh):
    sharded, alone = pair(Model("nce", tied=True, dense_layer=False), mesh)
    for classes in (40, 4):
        kept, sampler = min(classes, alone.head.num_classes), UnigramSampler(torch.arange(1, classes + 1))
        loss = sharded(torch.tensor([1]), torch.tensor([2]))
        loss.backward()
        for model in (sharded, alone):
            model.head.resize(classes, sampler)
        weight = whole(sharded.embedding.weight).detach()
        assert len(weight.unique(dim=0)) == classes
        assert_close(weight[:kept], alone.head.weight[:kept])
        assert_close(whole(sharded.head.bias), alone.head.bias)
        alone.head.weight.detach().copy_(weight)
        assert_same_results(
            sharded, alone, lambda model, ids: model(ids, ids), torch.tensor([0, classes - 1])
        )


class Checkpointed(Model):
    def forward(self, *inputs):
        return checkpoint(super().forward, *inputs, use_reentrant=False)


def check_other_tools(mesh):
    for shard in (lambda model: shard_rows(model, mesh), lambda model: model):
        assert_trains_as_one_process(Checkpointed("nce", tied=True), lambda m, s=shard: data_parallel(s(m)))
        for wrap in (
            lambda model, s=shard: data_parallel(torch.compile(s(model), backend="aot_eager")),
            lambda model, s=shard: torch.compile(data_parallel(s(model)), backend="aot_eager"),
        ):
            assert_trains_as_one_process(Model("tree"), wrap)

    model, alone = shard_rows(Model("tree", device="meta"), mesh), Model("tree")
    set_model_state_dict(model, alone.state_dict(), options=StateDictOptions(full_state_dict=True))
    assert_same_state(model, alone)
    model(*batch(0, 0)).backward()
    model.zero_grad(set_to_none=False)
    assert not whole_gradient(model.float().head.weight).any()

    embedding, scaler = shard_rows(nn.Embedding(6, 2, sparse=True), mesh), ShardedGradScaler("cpu")
    optimizer, before = OPTIMIZERS[0](embedding.parameters()), whole(embedding.weight).clone()
    scaler.scale(embedding(torch.tensor([0, 5])).sum(1) @ torch.tensor([1, torch.inf])).backward()
    scaler.step(optimizer)  # Only the last rank sees the overflow, and all must skip the step.
    assert torch.equal(whole(embedding.weight), before)


def check_bad_arguments(mesh):
    """A mistake on one rank raises on all of them, and leaves them in step."""
    is_wrong, input, target = dist.get_rank() == 1, torch.randn(2, FEATURES), torch.tensor([1, 2])
    for kind in ("tree", "nce"):
        torch.manual_seed(0)
        head, alone = pair(HEADS[kind](FEATURES, CLASSES), mesh)
        for error, method, good, bad in (
            (IndexError, head, (input, target), (input, target + CLASSES)),
            (ValueError, head, (input, target), (input, target, torch.ones(3))),
            (TypeError, head.nll, (input, target), (input, target.float())),
            (ValueError, head.log_prob, (input,), (input[:, 1:],)),
            (ValueError, head.sample, (input, 1), (input, -1)),
            (IndexError, lambda ids, h=head: h.topk(input, 1, exclude=ids), (target,), (target + CLASSES,)),
            (IndexError, shard_rows(nn.Embedding(3, 2), mesh), (target,), (-target,)),
        ):
            with pytest.raises(error) if is_wrong else pytest.raises(RuntimeError, match="rank 1 passed bad"):
                method(*(bad if is_wrong else good))
        with pytest.raises(RuntimeError, match="same method"):
            head.predict(input) if is_wrong else head(input, target)
        assert_close(head.nll(input, target), alone.nll(input, target))

    with pytest.raises(TypeError, match="must be or contain a head"):
        shard_rows(nn.Linear(2, 2), mesh)
    with pytest.raises(TypeError, match="mesh"):
        shard_rows(head, dist.group.WORLD)
    grid = init_device_mesh("cpu", (mesh.size(), 1), mesh_dim_names=("copies", "shards"))
    with pytest.raises(ValueError, match="one dimension"):
        shard_rows(alone, grid)
    with pytest.raises(ValueError, match="order"):
        shard_rows(alone, DeviceMesh("cpu", [*range(mesh.size())][::-1]))
    with pytest.raises(ValueError, match="group's ranks"):
        data_parallel(shard_rows(alone, grid["shards"]))
    with pytest.raises(ValueError, match="already sharded"):
        shard_rows(alone, mesh)
    with pytest.raises(ValueError, match="throw_on_early_termination"):
        data_parallel(head).join()
    linear = nn.Linear(FEATURES, CLASSES)
    tied = nn.Sequential(SampledSoftmax.from_linear(linear), linear)
    with pytest.raises(ValueError, match="from_linear"):
        shard_rows(tied, mesh)
    shard_rows(tied[0], mesh)
    with pytest.raises(RuntimeError, match="shard_rows on both"):
        linear(input).sum().backward()


@each_size
@pytest.mark.parametrize(
    "check",
    [
        check_training,
        check_whole_interface,
        check_other_dtypes_and_back_end,
        check_tree_search,
        check_embedding,
        check_embedding_bags,
        check_starting_values,
        check_resize,
        check_bad_arguments,
    ],
)
def test_on_ranks(check, size):
    on_ranks(size, check)


def test_with_compile_checkpointing_and_loss_scaling():
    on_ranks(2, check_other_tools)
