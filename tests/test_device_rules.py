"""Training as GPUs are really used: under autocast, on a side stream, in a graph, without waits, and over NCCL.

`make gpu-check` runs these on a GPU. On the CPU, streams, graphs and waits are stand-ins that do nothing, so
there the last three only show that the steps are repeatable, and that the tests themselves are sound.
"""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import torch_ops
from tests.contract import assert_identical

CLASSES, FEATURES, SHAPE = 300, 16, (5, 7)


def heads(sparse):
    counts, sizes = torch.arange(CLASSES, 0, -1), (FEATURES, CLASSES)
    streaming = torch_ops.InBatchSampler.streaming(CLASSES, torch_ops.UniformSampler(CLASSES))
    return {
        "tree": torch_ops.HierarchicalSigmoid(*sizes, tree=torch_ops.Tree.huffman(counts), sparse=sparse),
        "nce": torch_ops.NCE(
            *sizes, sampler=torch_ops.UnigramSampler(counts), num_negatives=9, sparse=sparse
        ),
        "negative": torch_ops.NegativeSampling(*sizes, sparse=sparse),
        "in_batch": torch_ops.SampledSoftmax(*sizes, sampler=streaming, num_negatives=9, sparse=sparse),
        "sigmoid": torch_ops.SampledSigmoid(*sizes, num_negatives=9, sparse=sparse),
        "full": torch_ops.FullSoftmax(*sizes),
    }


class Model(nn.Module):
    """Both kinds of column, two kinds of GRU, and one head."""

    def __init__(self, head, sparse=False):
        super().__init__()
        bucketize = torch_ops.BatchBucketize.from_quantiles(torch.randn(100, 2), 8)
        self.numbers = torch_ops.BucketEmbedding(bucketize, 4, interpolate=True, sparse=sparse)
        self.categories = torch_ops.EmbeddingBags([11, 11], 4, sparse=sparse)
        self.standard = torch_ops.GRU(FEATURES, FEATURES, batch_first=True)
        self.variant = torch_ops.GRU(FEATURES, FEATURES, batch_first=True, reset_after=False)
        self.head = heads(sparse)[head]

    def forward(self, numbers, categories, target):
        inputs = torch.cat([self.numbers(numbers), self.categories(categories)], -2).flatten(-2)
        states = self.standard(inputs)[0]
        return self.head(self.variant(states, lengths=torch.tensor([7, 3, 7, 1, 5]))[0], target)


def batch(seed, device):
    generator = torch.Generator().manual_seed(seed)
    numbers = torch.randn(*SHAPE, 2, generator=generator)
    categories = torch.randint(11, (*SHAPE, 2), generator=generator)
    return [
        tensor.to(device)
        for tensor in (numbers, categories, torch.randint(CLASSES, SHAPE, generator=generator))
    ]


class Run:
    """A model with its optimizer, and a batch that stays at one address."""

    def __init__(self, model, device):
        self.model, self.device, self.batch = model, device, batch(0, device)
        self.rate = torch.tensor(0.01, device=device)
        self.optimizer = torch_ops.optim.AdamW(model.parameters(), lr=self.rate)

    def step(self):
        self.optimizer.zero_grad()
        self.model(*self.batch).backward()
        torch_ops.optim.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()

    def train(self, seeds, step=None):
        """The weights after a step for each seed, each with its own batch, negatives and rate."""
        for seed in seeds:
            for held, fresh in zip(self.batch, batch(seed, self.device)):
                held.copy_(fresh)
            self.rate.fill_(0.01 / (1 + seed))
            torch.manual_seed(seed)
            (step or self.step)()
        weights = [weight.detach() for weight in self.model.parameters()]
        return [
            weight.full_tensor() if hasattr(weight, "full_tensor") else weight.clone() for weight in weights
        ]


def twins(head, device, sparse=False):
    model = Model(head, sparse).to(device)
    return model, copy.deepcopy(model)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def native(request):
    with torch_ops.use_backend("native"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


every_head = pytest.mark.parametrize("head", ["tree", "nce", "negative", "in_batch", "sigmoid", "full"])


@every_head
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_a_scaler_gives_nearly_the_gradients_of_float32(native, head, dtype):
    def gradients(model, enabled):
        scaler, run = torch.amp.GradScaler(native, init_scale=64.0, enabled=enabled), Run(model, native)
        torch.manual_seed(1)
        with torch.autocast(native, dtype, enabled=enabled):
            loss = model(*run.batch)
        scaler.scale(loss).backward()
        scaler.unscale_(run.optimizer)
        return [loss.detach(), *(weight.grad.to_dense() for weight in model.parameters())]

    model, twin = twins(head, native, sparse=True)
    for actual, expected in zip(gradients(model, True), gradients(twin, False), strict=True):
        assert_close(actual, expected, rtol=0, atol=8 * torch.finfo(dtype).eps * float(expected.abs().max()))


@contextlib.contextmanager
def side_stream(device):
    streams = torch.get_device_module(device)
    stream = streams.Stream()
    stream.wait_stream(streams.current_stream())
    with streams.stream(stream):
        yield
    streams.current_stream().wait_stream(stream)


@every_head
@pytest.mark.parametrize("sparse", [False, True])
def test_a_side_stream_gives_the_same_weights(native, head, sparse):
    expected, run = (Run(model, native) for model in twins(head, native, sparse))
    ballast = torch.ones(2048 if native == "cuda" else 2, 2048, device=native)

    def step_behind_other_work():
        # A kernel on another stream would overtake these products, and find the inputs missing.
        numbers = run.batch[0].clone()
        run.batch[0].fill_(torch.nan)
        for _ in range(20):
            ballast @ ballast.T
        run.batch[0].copy_(numbers)
        run.step()

    with side_stream(native):
        weights = run.train(range(3), step_behind_other_work)
    assert_identical(weights, expected.train(range(3)))


def captured(step, device):
    if device == "cpu":
        return step
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


@every_head
def test_a_captured_dense_step_follows_new_data_seeds_and_rates(native, head):
    expected, run = (Run(model, native) for model in twins(head, native))
    with side_stream(native):
        run.train(range(2))
    assert_close(
        run.train(range(2, 5), captured(run.step, native)), expected.train(range(5)), rtol=1e-3, atol=1e-4
    )


@contextlib.contextmanager
def refusing_waits(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@every_head
def test_a_dense_step_never_waits_for_the_device(native, head):
    expected, run = (Run(model, native) for model in twins(head, native))
    run.train([0])
    assert_identical(run.train([1], refusing_waits(native)(run.step)), expected.train(range(2)))


@pytest.fixture
def mesh(native):
    """One process, on NCCL or Gloo."""
    dist.init_process_group(
        "nccl" if native == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    yield init_device_mesh(native, (1,))
    dist.destroy_process_group()


@every_head
@pytest.mark.parametrize("sharded", [False, True])
def test_one_rank_trains_as_no_rank_does(native, mesh, head, sharded):
    model, twin = twins(head, native, sparse=True)
    if sharded:
        torch_ops.distributed.shard_rows(model.head, mesh)
        torch_ops.distributed.shard_rows(model.categories, mesh)
    weights = Run(torch_ops.distributed.data_parallel(model), native).train(range(3))
    assert_close(weights, Run(twin, native).train(range(3)), rtol=1e-3, atol=1e-4)
