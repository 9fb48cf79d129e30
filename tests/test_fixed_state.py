"""Trees, sampling tables and boundaries among other tools. `ModuleContract` has the cases for every module."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_swa_multi_avg_fn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.contract import ElementCounts, assert_identical, fixed_entries
from tests.ranks import on_ranks
from tests.saved_models import EveryModule, examples
from torch_ops import (
    NCE,
    BatchBucketize,
    BucketEmbedding,
    HierarchicalSigmoid,
    InBatchSampler,
    LogUniformSampler,
    Tree,
    UniformSampler,
    UnigramSampler,
    paddle,
)


def zipf(classes):
    return 1 / torch.arange(1.0, classes + 1)


def tree_head(seed, classes=40):
    counts = torch.rand(classes, generator=torch.Generator().manual_seed(seed))
    return HierarchicalSigmoid(2, classes, tree=Tree.huffman(counts))


def tree_examples():
    return examples()[0], torch.arange(5)


@pytest.mark.parametrize("multi_avg_fn", [None, get_swa_multi_avg_fn()])
def test_averaging_leaves_the_draws_alone(multi_avg_fn):
    head = NCE(4, 1000, sampler=UnigramSampler(zipf(1000)))
    averaged = AveragedModel(head, multi_avg_fn=multi_avg_fn, use_buffers=True)
    for _ in range(2):
        averaged.update_parameters(head)
    assert abs((averaged.module.sampler.sample(100_000) == 0).float().mean() - 0.134) < 0.005


def test_lightnings_weight_averaging(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.parts = EveryModule(variant=1)

        def training_step(self, batch, _):
            results = self.parts(*batch)
            return results["tree"].sum() + results["buckets"].sum() + self.parts.negative(*batch)

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    model = Model()
    before = fixed_entries(model)
    quiet = dict(
        logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False
    )
    averaging = lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.9)
    trainer = lightning.Trainer(max_epochs=2, devices=1, accelerator="cpu", callbacks=averaging, **quiet)
    batches = torch.utils.data.DataLoader([examples()] * 3, batch_size=None)
    trainer.fit(model, batches, batches)
    after = fixed_entries(model)
    assert after.pop("parts.paddle.steps") >= 6
    assert_identical(after, {name: before[name] for name in after})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_large_tree_cast_to_half_is_refused(dtype):
    state = {name: tensor.to(dtype) for name, tensor in tree_head(0, 5000).state_dict().items()}
    with pytest.raises(ValueError, match=r"damaged: parent_edges was cast .* tree\.parent_edges"):
        tree_head(1, 5000).load_state_dict(state)
    with pytest.raises(ValueError, match="damaged"):
        tree_head(1, 5000).load_state_dict({name: tensor.long() for name, tensor in state.items()})


def test_every_edit_of_a_checkpoint_is_refused():
    saved, model = EveryModule(variant=1), EveryModule(variant=2)
    for name, tensor in fixed_entries(saved).items():
        if name in ("paddle.steps", "paddle.sampler.log_total_bits"):  # Any number could be right there.
            continue
        for position in {0, tensor.numel() // 2, tensor.numel() - 1}:
            edited = tensor.clone()
            edited.view(-1)[position] += 1e-3 if tensor.is_floating_point() else 2**44
            with pytest.raises(ValueError, match=f"damaged.*{name}"):
                model.load_state_dict(saved.state_dict() | {name: edited})


def test_a_tree_with_a_cycle_is_refused():
    parent_edges = torch.tensor([-1, 4, 2, 0, 1, 3, 5])
    edge_vertices = torch.empty_like(parent_edges).index_put_((parent_edges,), torch.arange(7))
    with pytest.raises(ValueError, match="cycle"):
        Tree.complete(4).load_state_dict({"parent_edges": parent_edges, "edge_vertices": edge_vertices})


def test_the_average_of_two_models_state_is_refused():
    first, second = EveryModule(variant=1), EveryModule(variant=2)
    for name in ("uniform", "log_uniform", "tree", "negative", "softmax", "paddle", "bucketize", "buckets"):
        states = (getattr(model, name).state_dict() for model in (first, second))
        one, other = states
        mean = {key: (one[key] / 2 + other[key] / 2).to(one[key].dtype) for key in one}
        with pytest.raises(ValueError, match="damaged"):
            getattr(EveryModule(variant=7), name).load_state_dict(mean)


@pytest.mark.parametrize("through", ["attribute", "state_dict"])
def test_damage_in_place_is_refused_until_a_good_checkpoint_is_loaded(through):
    head = tree_head(0)
    good, expected = copy.deepcopy(head.state_dict()), head(*tree_examples())
    edges = head.tree.parent_edges if through == "attribute" else head.state_dict()["tree.parent_edges"]
    edges.copy_(edges.flip(0))
    for twin in (head, copy.deepcopy(head), head.eval().double().float()):
        with pytest.raises(ValueError, match="damaged"):
            twin(*tree_examples())
    with pytest.raises(ValueError, match="damaged"):
        tree_head(1).load_state_dict(head.state_dict())
    head.load_state_dict(good)
    assert_identical(head(*tree_examples()), expected)


def test_a_write_that_pytorch_does_not_see_has_no_effect():
    head = tree_head(0)
    before = fixed_entries(head)
    head.state_dict()["tree.parent_edges"].data.zero_()
    assert_identical(fixed_entries(head), before)


def test_an_averaged_copy_with_another_tree_is_refused():
    head = tree_head(0)
    averaged = AveragedModel(head, use_buffers=True)
    head.load_state_dict(tree_head(1).state_dict())
    averaged.update_parameters(head)
    with pytest.raises(ValueError, match="another one"):
        averaged(*tree_examples())


def test_compiled_code_follows_a_load_in_place():
    head, saved = tree_head(0), tree_head(1)
    for name, tensor in head.state_dict().items():
        tensor.copy_(saved.state_dict()[name])
    torch.compiler.reset()
    compiled = torch.compile(head, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*tree_examples()), saved(*tree_examples()))
    head.load_state_dict(tree_head(2).state_dict())
    assert_close(compiled(*tree_examples()), head(*tree_examples()))


def test_functional_call_uses_the_state_that_it_is_given():
    head, other = tree_head(0), tree_head(1)
    expected = head(*tree_examples())
    given = torch.func.functional_call(head, dict(other.state_dict()), tree_examples())
    assert_identical((given, head(*tree_examples())), (other(*tree_examples()), expected))


def test_an_ensemble_needs_one_tree():
    def losses(heads):
        state = torch.func.stack_module_state(heads)
        return torch.func.vmap(lambda *each: torch.func.functional_call(heads[0], each, tree_examples()))(
            *state
        )

    heads = [tree_head(0), tree_head(0)]
    assert_close(losses(heads), torch.stack([head(*tree_examples()) for head in heads]))
    with pytest.raises(ValueError, match="another one"):
        losses([tree_head(0), tree_head(1)])


def test_modules_do_not_share_state():
    bucketize, extra = BatchBucketize([[0.5, 1.5]]), UniformSampler(9)
    first, second = BucketEmbedding(bucketize, 2), BucketEmbedding(bucketize, 2)
    source = BucketEmbedding(BatchBucketize([[7.0, 8.0]]), 2)
    first.load_state_dict(source.state_dict(), assign=True)
    source.load_state_dict(second.state_dict())
    assert first.bucketize.boundaries.tolist() == [7, 8]
    assert second.bucketize.boundaries.tolist() == bucketize.boundaries.tolist() == [0.5, 1.5]

    InBatchSampler([1] * 9, extra).extra.load_state_dict(UniformSampler(9, exclude=[0]).state_dict())
    assert extra.never_drawn is None


def test_never_drawn_follows_a_load():
    counts = [0, 0, 1, 2]
    assert InBatchSampler(counts, UniformSampler(4)).never_drawn is None
    for sampler, saved in (
        (UniformSampler(4), UniformSampler(4, exclude=[0, 1])),
        (LogUniformSampler(4), LogUniformSampler(4, exclude=[0, 1])),
        (UnigramSampler([1] * 4), UnigramSampler(counts)),
        (InBatchSampler([1] * 4), InBatchSampler(counts)),
        (
            InBatchSampler([1] * 4, UniformSampler(4)),
            InBatchSampler([0, 0, 0, 1], UniformSampler(4, exclude=[0, 1])),
        ),
    ):
        assert sampler.never_drawn is None
        sampler.load_state_dict(saved.state_dict())
        assert sampler.never_drawn.tolist() == [True, True, False, False]


@pytest.mark.parametrize("seed", range(4))
def test_whatever_is_built_can_be_loaded(seed):
    torch.manual_seed(seed)
    for classes in (1, 2, 63, 64, 65, 20_000):
        counts = torch.rand(classes, dtype=torch.float64) ** (40 * seed) * (torch.rand(classes) < 0.7)
        counts[-1] = 1
        excluded = (counts == 0).nonzero()[:, 0]
        for module in (
            UnigramSampler(counts),
            UniformSampler(classes, exclude=excluded),
            LogUniformSampler(classes, exclude=excluded),
            Tree.huffman(counts),
        ):
            module._check_state(fixed_entries(module))
            assert_identical(fixed_entries(copy.deepcopy(module)), fixed_entries(module))


def test_state_that_is_built_or_loaded_in_inference_mode_can_be_trained_on():
    with torch.inference_mode():
        tree = Tree.complete(40)
        tree.load_state_dict(tree_head(0).tree.state_dict())
    head = HierarchicalSigmoid(2, 40, tree=tree)
    with torch.inference_mode():
        head.load_state_dict(head.state_dict())
    head(*tree_examples()).backward()
    assert head.weight.grad.any()


def test_a_step_reads_nothing_of_the_size_of_the_state():
    head = NCE(2, 50_000, sampler=UnigramSampler(zipf(50_000)), sparse=True)
    head.state_dict()
    for buffer in head.buffers():  # as DDP does before each step
        buffer.copy_(buffer.clone())
    with ElementCounts() as counts:
        head(*examples()).backward()
    assert 0 < counts.largest < 5000


@pytest.mark.parametrize("preserve_rng_state", [True, False])
def test_a_seeded_paddle_layer_repeats_its_draws_when_it_is_recomputed(preserve_rng_state):
    layer = paddle.NCE(70, 2, seed=1)
    twin = copy.deepcopy(layer)
    options = dict(use_reentrant=False, preserve_rng_state=preserve_rng_state)
    for _ in range(2):
        layer(*examples()).sum().backward()
        checkpoint(twin, *examples(), **options).sum().backward()
    assert_identical((twin.weight.grad, twin.steps), (layer.weight.grad, layer.steps))
    if not preserve_rng_state:
        with pytest.raises(RuntimeError, match="preserve_rng_state"):
            sum(checkpoint(twin, *examples(), **options).sum() for _ in range(2)).backward()


def wrapped_and_saved(mesh, folder):
    rank, inputs = dist.get_rank(), tree_examples()
    if rank:
        with pytest.raises(ValueError, match="alike in every process"):
            DistributedDataParallel(tree_head(rank))(*inputs)
    else:
        DistributedDataParallel(tree_head(rank))(*inputs)

    saved = nn.Sequential(EveryModule(variant=1))
    dcp.save(saved.state_dict(), checkpoint_id=folder)
    expected = fixed_entries(saved)
    for wrap in (DistributedDataParallel, torch.compile, lambda model: fully_shard(model, mesh=mesh)):
        model = nn.Sequential(EveryModule(variant=2))
        wrapped = wrap(model)
        dcp.load(state := get_model_state_dict(wrapped), checkpoint_id=folder)
        set_model_state_dict(wrapped, state)
        assert_identical(fixed_entries(model), expected)

    with torch.device("meta"):
        head = HierarchicalSigmoid(2, 40)
    fully_shard(head, mesh=mesh).to_empty(device="cpu")
    saved = tree_head(1)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(head, {} if rank else saved.state_dict(), options=options)
    assert_close(head(*inputs), saved(*inputs))


def test_under_ddp_and_fsdp(tmp_path):
    on_ranks(2, wrapped_and_saved, tmp_path)
