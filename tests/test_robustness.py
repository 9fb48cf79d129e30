"""The operators in the settings of real programs: threads, forked workers, odd tensors and long runs."""

import gc
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_ops
from tests.contract import assert_identical
from torch_ops import Candidates, Tree
from torch_ops._build import build


class Everything(nn.Module):
    """A model that goes through every family of kernels."""

    def __init__(self, classes=500, sparse=True):
        super().__init__()
        bucketize = torch_ops.BatchBucketize.from_quantiles(torch.randn(100, 2), 8)
        self.buckets = torch_ops.BucketEmbedding(bucketize, 8, interpolate=True, sparse=sparse)
        self.gru = torch_ops.GRU(16, 16, batch_first=True)
        self.tree = torch_ops.HierarchicalSigmoid(
            16, classes, tree=Tree.huffman(torch.rand(classes)), sparse=sparse
        )
        self.table = torch_ops.NCE(16, classes, sparse=sparse)
        self.full = torch_ops.FullSoftmax(16, classes)
        self.bags = torch_ops.EmbeddingBags([classes], 16, sparse=sparse)

    def forward(self, features, target):
        states = self.gru(self.buckets(features).flatten(-2) + self.bags(target[..., None])[..., 0, :])[0]
        table = states, target, self.table.weight, self.table.bias
        shared = torch_ops.nce_loss(*table, Candidates(target[0]), sparse=self.table.sparse)
        own = torch_ops.sampled_softmax_loss(
            *table, Candidates(target[..., None] // 2), sparse=self.table.sparse
        )
        labels = torch_ops.sampled_sigmoid_loss(
            *table, Candidates(target[:, :1].unsqueeze(1) // 3), sparse=self.table.sparse
        )
        return self.tree(states, target) + self.full(states, target) + shared + own + labels


def batch(seed, examples=40):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(examples, 30, 2, generator=generator), torch.randint(
        500, (examples, 30), generator=generator
    )


def results(model, seed, examples=40):
    loss = model(*batch(seed, examples))
    return loss.detach(), *(grad.to_dense() for grad in torch.autograd.grad(loss, list(model.parameters())))


def test_calls_from_several_threads(cpu):
    model = Everything()
    expected = [results(model, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert_identical(list(pool.map(lambda seed: results(model, seed), range(8))), expected)


def test_results_hardly_depend_on_the_thread_count():
    model, threads = Everything().double(), torch.get_num_threads()
    model.register_forward_pre_hook(lambda _, args: (args[0].double(), args[1]))
    expected = results(model, 0, examples=400)
    try:
        for count in (1, 3, 7):
            torch.set_num_threads(count)
            assert_close(results(model, 0, examples=400), expected, rtol=1e-10, atol=1e-12)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_data_loader_workers(cpu):
    model, sampler = Everything(), torch_ops.UniformSampler(10**6)
    expected = [results(model, seed)[0] for seed in range(4)]  # The parent's thread pool is now running.

    def work(seed):
        with torch.no_grad():
            return model(*batch(seed)), sampler.sample(20_000)

    options = dict(
        batch_size=None, num_workers=2, collate_fn=work, multiprocessing_context="fork", timeout=300
    )
    losses, draws = zip(*torch.utils.data.DataLoader(range(4), **options))
    assert_close(list(losses), expected)
    assert len({tuple(ids[:5].tolist()) for ids in draws}) == 4


def long_calls():
    """Each would take seconds, in little memory."""
    input, target = torch.randn(20_000, 64), torch.zeros(20_000, dtype=torch.int64)
    weight, negatives = torch.randn(200_000, 64), torch.arange(200_000)
    tree, table = torch_ops.HierarchicalSigmoid(64, 200_000), torch_ops.SampledSoftmax(64, 200_000)
    return {
        "exact softmax": lambda: torch_ops.linear_cross_entropy(input.requires_grad_(), weight, target),
        "topk": lambda: torch_ops.topk_logits(input, weight, None, 1),
        "index": lambda: torch_ops.TopKIndex(weight)(input.repeat(4, 1), 1),
        "rank": lambda: table.rank(input, target),
        "sample": lambda: table.sample(input),
        "tree topk": lambda: tree.topk(input / 100, 1),
        "shared negatives": lambda: torch_ops.nce_loss(
            input.repeat(10, 1), target.repeat(10), weight, None, Candidates(negatives[:8192])
        ),
        "own negatives": lambda: torch_ops.nce_loss(
            input, target, weight, None, Candidates(negatives[:20_000].expand(20_000, -1))
        ),
        "gru": lambda: torch_ops.GRU(1, 2048)(input[:5000, :1]),
    }


@pytest.mark.parametrize(
    "name",
    [
        "exact softmax",
        "topk",
        "index",
        "rank",
        "sample",
        "tree topk",
        "shared negatives",
        "own negatives",
        "gru",
    ],
)
def test_ctrl_c_gets_through_to_a_long_call(name):
    def interrupt_if_a_kernel_is_asking(number, frame):
        if frame.f_code.co_filename == build.__file__ and frame.f_code.co_name == "<lambda>":
            raise KeyboardInterrupt

    call, previous = long_calls()[name], signal.signal(signal.SIGALRM, interrupt_if_a_kernel_is_asking)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    try:
        with torch_ops.use_backend("native"), pytest.raises(KeyboardInterrupt):
            call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert torch.is_grad_enabled() and results(Everything(), 0, examples=2)[0].isfinite()


def test_a_step_leaves_nothing_behind_for_the_garbage_collector(cpu):
    model, (features, target) = Everything(), batch(0)
    results(model, 0)
    gc.disable()
    try:
        model(features.requires_grad_(), target).backward()
        alive = weakref.ref(features)
        del features
        assert alive() is None
    finally:
        gc.enable()


def test_a_table_whose_storage_was_freed_is_refused():
    model = Everything()
    model.tree.weight.untyped_storage().resize_(0)
    with torch_ops.use_backend("native"), pytest.raises(ValueError, match="storage"):
        model(*batch(0))


def test_lazily_negated_and_zero_tensors(cpu):
    input, weight, target = torch.randn(3, 4), torch.randn(5, 4), torch.arange(3)
    negated = torch.complex(weight, -weight).conj().imag
    assert negated.is_neg()
    assert_close(
        torch_ops.hsigmoid_loss(input, target, negated), torch_ops.hsigmoid_loss(input, target, weight)
    )
    zeros = torch._efficientzerotensor(5, 4)
    assert_close(
        torch_ops.hsigmoid_loss(input, target, zeros), torch_ops.hsigmoid_loss(input, target, weight * 0)
    )


def test_vectorised_jacobians_and_hessians(cpu):
    model, (features, target) = Everything(sparse=False), batch(0, examples=1)
    features, target = features[:, :2], target[:, :2]
    for derivative in (torch.autograd.functional.jacobian, torch.autograd.functional.hessian):
        expected = derivative(lambda features: model(features, target), features)
        assert_close(derivative(lambda features: model(features, target), features, vectorize=True), expected)


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16], ids=str)
def test_another_default_dtype(cpu, default):
    torch.set_default_dtype(default)
    try:
        tree = Tree.cluster(torch.randn(30, 4))
        in_batch = torch_ops.InBatchSampler([1] * 30, torch_ops.LogUniformSampler(30))
        for head in (torch_ops.HierarchicalSigmoid(4, 30, tree=tree), torch_ops.NCE(4, 30, sampler=in_batch)):
            assert head(torch.randn(3, 4), torch.arange(3)).isfinite()
        log_count = in_batch.candidates(torch.zeros(301, dtype=torch.int64), 1).target_log_count[0]
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(
        log_count.float(), in_batch.candidates(torch.zeros(301, dtype=torch.int64), 1).target_log_count[0]
    )


def test_compile_around_func_transforms(cpu):
    torch.compiler.reset()
    input, weight, target = torch.randn(3, 4), torch.randn(5, 4), torch.arange(3)

    def loss(weight, input, target):
        return torch_ops.hsigmoid_loss(input, target, weight) + torch_ops.nce_loss(
            input, target, weight, None, Candidates(torch.arange(2))
        )

    per_example = torch.vmap(torch.func.grad(loss), (None, 0, 0))
    compiled = torch.compile(per_example, backend="aot_eager", fullgraph=True)
    assert_close(compiled(weight, input, target), per_example(weight, input, target))
