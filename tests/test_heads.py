"""The interface that all heads share."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.contract import (
    FLOATS,
    ModuleContract,
    OperatorContract,
    assert_accurate,
    assert_survives_bad_arguments,
)
from tests.test_samplers import assert_drawn_from
from tests.tree_shapes import chain, random_tree
from torch_ops import (
    NCE,
    FullSoftmax,
    Head,
    HierarchicalSigmoid,
    InBatchSampler,
    LogUniformSampler,
    NegativeSampling,
    SampledSoftmax,
    Tree,
    UniformSampler,
    UnigramSampler,
    topk_logits,
    use_backend,
)


def counts(classes):
    return torch.rand(classes) + 0.01


HEADS = {
    "tree": lambda d, v, **o: HierarchicalSigmoid(d, v, tree=random_tree(v), **o),
    "nce": lambda d, v, **o: NCE(d, v, sampler=LogUniformSampler(v), num_negatives=6, **o),
    "cosine": lambda d, v, **o: SampledSoftmax(
        d,
        v,
        sampler=InBatchSampler(counts(v), UniformSampler(v)),
        num_negatives=3,
        temperature=0.3,
        normalize=True,
        **o,
    ),
    "negative sampling": lambda d, v, **o: NegativeSampling(d, v, sampler=UnigramSampler(counts(v)), **o),
    "full": lambda d, v, **o: FullSoftmax(d, v, label_smoothing=0.1, z_loss=0.01, softcap=20.0, **o),
}
each_head = pytest.mark.parametrize("kind", HEADS)


def trained(kind, features, classes, scale=1.0, **options):
    head = HEADS[kind](features, classes, **options)
    for parameter in head.parameters():
        parameter.detach().normal_(0, scale)
    return head


class TestModules(ModuleContract):
    repr_shows = "in_features=5, num_classes=11"
    ships = True

    @pytest.fixture(autouse=True, params=HEADS)
    def kind(self, request):
        self.make = HEADS[request.param]

    def build(self, **factory):
        return self.make(5, 11, **factory)

    def inputs(self, dtype):
        return torch.randn(2, 3, 5).to(dtype), torch.randint(11, (2, 3))

    def serve(self, head, input, exclude):
        return head.log_prob(input), head.topk(input, 3, exclude=exclude[..., None]), head.predict(input)


class Method(torch.nn.Module):
    def __init__(self, head, name):
        super().__init__()
        self.head, self.name = head, name

    def forward(self, *args):
        return getattr(self.head, self.name)(*args)


class TestExactNll(OperatorContract):
    """A head's method as a function of the head's parameters."""

    differentiable = ("input", "weight", "bias")
    per_example = ("input", "target")
    is_loss = is_module = True
    kind, method, rows = "negative sampling", "nll", 11

    @pytest.fixture(autouse=True)
    def heads(self):
        head = Method(HEADS[self.kind](7, 11), self.method)
        self.on = {"cpu": head, "cuda": copy.deepcopy(head).cuda() if torch.cuda.is_available() else None}

    def arguments(self, examples, dtype):
        reals = {"input": (examples, 7), "weight": (self.rows, 7), "bias": (self.rows,)}
        target = torch.randint(11, (examples,))
        target[1:2] = -100
        arguments = {name: torch.randn(shape).to(dtype) for name, shape in reals.items()}
        return arguments | ({"target": target} if "target" in self.per_example else {})

    def call(self, weight, bias, **inputs):
        head = self.on["cuda" if weight.is_cuda else "cpu"]
        return torch.func.functional_call(
            head, {"head.weight": weight, "head.bias": bias}, tuple(inputs.values())
        )

    def test_autocast(self, device):
        """The table is multiplied in the autocast dtype, and the results are not rounded to it."""
        arguments = self.make(device)
        arguments |= {
            "input": arguments["input"].bfloat16(),
            "weight": arguments["weight"].bfloat16().float(),
        }
        call = torch.autocast(device, torch.bfloat16)(self.call)
        for result, expected in zip(
            self.results(arguments, call), self.exact_results(arguments), strict=True
        ):
            assert_accurate(result, expected, torch.bfloat16 if result.grad_fn is None else torch.float32)

    def test_errors_name_the_argument(self, cpu):
        with pytest.raises(ValueError, match=r"input must have shape \(\*, 7\)"):
            self.call(**self.make(cpu) | {"input": torch.zeros(5, 8)})


class TestTreeLogProb(TestExactNll):
    per_example = ("input",)
    kind, method, rows = "tree", "log_prob", 10


class TestTopkLogits(OperatorContract):
    per_example = ("input", "exclude")
    is_loss = True

    def arguments(self, examples, dtype):
        reals = {"input": (examples, 7), "weight": (300, 7), "bias": (300, 1)}
        arguments = {name: torch.randn(shape).to(dtype) for name, shape in reals.items()}
        arguments["weight"] = arguments["weight"].bfloat16().to(dtype)  # Autocast rounds it.
        return arguments | {"exclude": torch.randint(-1, 300, (examples, 40))}

    def call(self, **arguments):
        return topk_logits(**arguments, k=3)


@pytest.mark.parametrize("shape", [(1, 5, 1), (3, 50, 700), (100, 33, 40_000)], ids=str)
def test_topk_logits_equals_the_full_matrix(device, shape):
    examples, features, classes = shape
    input, weight = (
        torch.randn(examples, features, device=device),
        torch.randn(classes, features, device=device),
    )
    bias, k = torch.randn(classes, device=device), min(classes, 20)
    logits, ids = topk_logits(input, weight, bias, k)
    full = F.linear(input.double(), weight.double(), bias.double())
    assert_accurate(logits, full.topk(k).values)
    assert_accurate(logits, full.gather(1, ids))


@each_head
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_log_prob_nll_and_eval_loss_agree(device, kind, dtype):
    head = trained(kind, 6, 700, device=device, dtype=dtype).eval()
    input, target = (
        torch.randn(2, 4, 6, device=device, dtype=dtype),
        torch.randint(700, (2, 4), device=device),
    )
    target[0, 0], scale = -100, torch.rand(2, 4, device=device)
    log_prob = head(input)
    with torch.no_grad():  # For a gradient, unit rows are made first, and so are rounded like any operand.
        assert_accurate(head(input), log_prob, dtype if kind == "cosine" else None)
    assert_accurate(log_prob.gather(-1, head.predict(input)[..., None])[..., 0], log_prob.amax(-1))
    assert_accurate(log_prob.exp().sum(-1), torch.ones(2, 4))
    expected = F.nll_loss(log_prob.transpose(1, 2), target, reduction="none")
    assert_accurate(head.nll(input, target), expected)
    assert_accurate(head(input, target, scale), (expected * scale).sum() / 7)
    assert head.log_prob(input[0, 0]).shape == (700,) and head.nll(input[0, 1], target[0, 1]).shape == ()


@pytest.mark.parametrize("shape", [(1, 5, 1), (3, 50, 700), (7, 1, 257), (450, 33, 3000)], ids=str)
@pytest.mark.parametrize("bias", [True, False])
def test_nll_has_the_gradients_of_cross_entropy(device, shape, bias):
    examples, features, classes = shape
    head = SampledSoftmax(features, classes, bias=bias, device=device)
    input = torch.randn(examples, features, device=device, requires_grad=True)
    target, scale = torch.randint(classes, (examples,), device=device), torch.randn(examples, device=device)
    leaves = [input, *head.parameters()]
    exact = F.cross_entropy(F.linear(*(leaf.double() for leaf in leaves)), target, reduction="none")
    grads = torch.autograd.grad(head.nll(input, target), leaves, scale)
    for grad, expected in zip(grads, torch.autograd.grad(exact, leaves, scale.double())):
        assert_accurate(grad.to_dense(), expected)


@each_head
def test_ignored_nan_input_touches_no_gradient(device, kind):
    head, input = HEADS[kind](3, 9, device=device), torch.randn(4, 3, device=device)
    input[1] = torch.nan
    input.requires_grad_()
    target = torch.tensor([0, -100, 8, 2], device=device)
    for training in (True, False):
        grads = torch.autograd.grad(head.train(training)(input, target), [input, *head.parameters()])
        assert all(grad.isfinite().all() for grad in grads) and not grads[0][1].any()


@pytest.mark.parametrize("kind", [kind for kind in HEADS if kind != "full"])
def test_sparse_gradients_equal_dense_ones(device, kind):
    head, input = HEADS[kind](3, 500, device=device), torch.randn(6, 3, device=device)
    grads = []
    for head.sparse in (False, True):
        torch.manual_seed(1)
        grads.append(
            torch.autograd.grad(head(input, torch.arange(6, device=device)), list(head.parameters()))
        )
    for dense, sparse in zip(*grads):
        assert_close(sparse.to_dense(), dense)
        assert sparse._indices()[0].tolist() == grads[0][1].nonzero()[:, 0].tolist()


@pytest.mark.kernels
@each_head
@pytest.mark.parametrize(("examples", "scale"), [(1, 1.0), (40, 2.0), (40, 0.01), (40, 0.0)])
def test_topk_is_exact(device, kind, examples, scale):
    head, input = trained(kind, 9, 600, scale, device=device), torch.randn(examples, 9, device=device)
    log_prob = head.log_prob(input).detach()
    exclude = F.pad(log_prob.topk(3).indices[:, ::2], (0, 1), value=-1)
    for excluded in (None, exclude, exclude[0]):
        allowed = log_prob.clone()
        if excluded is not None:
            allowed.scatter_(1, excluded.expand(examples, 3)[:, :2], -math.inf)
        values, classes = head.topk(input, 7, exclude=excluded)
        assert_close(values, allowed.topk(7).values, rtol=1e-5, atol=1e-5)
        assert_close(values, allowed.gather(1, classes), rtol=1e-5, atol=1e-5)
        assert (classes.sort().values.diff() > 0).all() and not values.requires_grad


@pytest.mark.kernels
@each_head
@pytest.mark.parametrize("examples", [2, 40])
def test_topk_runs_out_of_classes_and_contains_nan(device, kind, examples):
    head, input = HEADS[kind](3, 200, device=device), torch.randn(examples, 3, device=device) / 100
    input[-1, 0] = torch.nan
    values, classes = head.topk(input, 202, exclude=torch.arange(1, 200, device=device))
    assert (
        (classes[:-1, 0] == 0).all() and (classes[:, 1:] == -1).all() and (values[:-1, 1:] == -math.inf).all()
    )
    assert values[-1].isnan().all() and head.predict(input)[-1] == -1
    assert (head.sample(input, 3) == -1).tolist() == [[False] * 3] * (examples - 1) + [[True] * 3]
    assert head.topk(input[:0], 3)[0].shape == (0, 3) and head.topk(input, 0)[1].shape == (examples, 0)


@pytest.mark.kernels
@each_head
@pytest.mark.parametrize("scale", [1.0, 0.0], ids=["trained", "ties"])
@pytest.mark.parametrize("shape", [None, (30,), (2, 1, 30), (2, 20, 30)], ids=str)
def test_rank_counts_the_other_classes_that_score_as_high(device, kind, scale, shape):
    head = trained(kind, 4, 300, scale, device=device, dtype=torch.float64)
    input, target = torch.randn(2, 20, 4, device=device).double(), torch.randint(300, (2, 20), device=device)
    log_prob, classes = head(input).round(decimals=10), torch.arange(300, device=device)
    is_rival = (log_prob >= log_prob.gather(2, target[..., None])) & (classes != target[..., None])
    exclude = shape and torch.randint(-1, 300, shape, device=device)
    if shape:
        is_rival &= (exclude[..., None] != classes).all(-2)
    expected = is_rival.sum(2)
    target[0, 0], expected[0, 0] = -100, -1
    assert torch.equal(head.rank(input, target.int(), exclude=exclude), expected)


def test_a_tree_refuses_exclude_in_its_loss():
    head, input, target = HierarchicalSigmoid(3, 9), torch.zeros(2, 3), torch.arange(2)
    for call in (head, head.nll):
        with pytest.raises(ValueError, match="exclude"):
            call(input, target, exclude=target)


@each_head
def test_a_head_is_no_embedding_and_shows_only_its_interface(kind):
    head = HEADS[kind](3, 9)
    assert isinstance(head, Head) and not isinstance(head, (torch.nn.Embedding, torch.nn.EmbeddingBag))
    methods = {name for name in dir(type(head)) if callable(getattr(head, name, None)) and name[0] != "_"}
    interface = "nll log_prob topk predict rank sample reset_parameters"
    interface += " logits from_linear to_linear index_vectors query_vectors resize" * (kind != "tree")
    assert methods - set(dir(torch.nn.Module)) == set(interface.split())


def test_the_best_class_is_not_found_by_greedy_descent(device):
    tree = Tree.from_paths([[0, 1], [0, 1], [0, 2], [0, 2]], [[1, 1], [1, 0], [0, 1], [0, 0]])
    head, input = HierarchicalSigmoid(1, 4, tree=tree, device=device), torch.zeros(1, device=device)
    head.bias.detach().copy_(torch.tensor([0.6, 0.5, 0.9]).logit())
    assert_close(head(input).exp().cpu(), torch.tensor([0.3, 0.3, 0.36, 0.04]))
    assert head.predict(input) == 2


@pytest.mark.parametrize("make", [HierarchicalSigmoid, SampledSoftmax])
def test_probabilities_near_one_keep_their_accuracy(device, make):
    head = make(1, 2, device=device)
    head.bias.detach().zero_()[-1] = 20
    nll = head.nll(torch.zeros(2, 1, device=device), torch.arange(2, device=device))
    assert_close(nll.tolist(), [20.0, 2.0611536e-9], rtol=1e-6, atol=0)
    if make is HierarchicalSigmoid:
        assert_close(head(torch.zeros(1, device=device)), -nll, rtol=1e-6, atol=0)


def test_very_deep_tree(device):
    head = HierarchicalSigmoid(3, 300, tree=chain(300), device=device)
    head.bias.detach().fill_(6)
    input = torch.randn(2, 3, device=device)
    assert_close(head.topk(input, 5)[0], head(input).topk(5).values)
    assert_close(head.nll(input, torch.full((2,), 299, device=device)), -head(input)[:, 299])


@each_head
def test_samples_follow_the_model(device, kind):
    head, input = trained(kind, 4, 12, 0.4, device=device), torch.randn(2, 4, device=device)
    samples = head.sample(input, 20_000, generator=torch.Generator(device).manual_seed(0))
    for drawn, log_prob in zip(samples, head(input).detach()):
        assert_drawn_from(drawn, log_prob.exp())
    assert torch.equal(samples, head.sample(input, 20_000, generator=torch.Generator(device).manual_seed(0)))


@pytest.mark.kernels
def test_tree_draws_are_those_of_aten(device):
    head = trained("tree", 37, 90, device=device, dtype=torch.float64)
    input, draws = torch.randn(5, 37, device=device, dtype=torch.float64), []
    for backend in ("native", "aten"):
        with use_backend(backend):
            draws.append(head.sample(input, 7, generator=torch.Generator(device).manual_seed(0)))
    assert torch.equal(*draws)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.size = max(
            self.size, *(t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor)), 0
        )
        return result


@pytest.mark.parametrize("kind", ["tree", "nce"])
def test_exact_evaluation_never_holds_the_full_matrix(cpu, kind):
    head, input, saved = HEADS[kind](2, 60_000), torch.randn(600, 2), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t)
    with LargestTensor() as largest, hooks:
        head.nll(input, torch.arange(600)).sum().backward()
        head.topk(input, 3)
        head.rank(input, torch.arange(600))
    assert max(largest.size, sum(saved)) < 600 * 60_000 / 4


@each_head
def test_inference_compiles_and_maps(device, kind):
    torch.compiler.reset()
    head, input = trained(kind, 4, 30, device=device), torch.randn(3, 2, 4, device=device)

    def infer(input):
        return *head.topk(input, 3), head.sample(input, 2)

    expected = head.topk(input, 3)
    for run in (
        torch.compile(infer, fullgraph=True, backend="aot_eager"),
        torch.vmap(infer, randomness="different"),
    ):
        *top, samples = run(input)
        assert_close(tuple(top), expected)
        assert samples.shape == (3, 2, 2) and samples.min() >= 0 and samples.max() < 30


def test_inductor_draws_the_same_samples(device):
    """With more draws than a vector has lanes, so that the random bits would be made in a loop."""
    torch.compiler.reset()
    head, input = FullSoftmax(4, 30, device=device), torch.randn(222, 4, device=device)
    samples = []
    for sample in (
        head.sample,
        torch.compile(head.sample, fullgraph=True, options={"fallback_random": True}),
    ):
        torch.manual_seed(0)
        samples.append(sample(input))
    assert_close(*samples)


@each_head
def test_per_example_gradients(device, kind):
    head, input = HEADS[kind](4, 30, device=device), torch.randn(1, 2, 4, device=device).expand(3, 2, 4)
    target, parameters = torch.arange(2, device=device).expand(3, 2), dict(head.named_parameters())
    gradient = torch.func.grad(lambda *args: torch.func.functional_call(head, args[0], args[1:]))
    torch.manual_seed(1)
    grads = torch.vmap(gradient, (None, 0, 0), randomness="same")(parameters, input, target)
    torch.manual_seed(1)
    assert_close(grads["weight"][2], torch.autograd.grad(head(input[0], target[0]), head.weight)[0])


@pytest.mark.kernels
@pytest.mark.parametrize("kind", ["tree", "nce"])
def test_searches_survive_bad_arguments_through_torch_ops(kind):
    head, input = trained(kind, 3, 200, 0.01), torch.randn(20, 3)
    assert_survives_bad_arguments(lambda: (head.topk(input, 2, exclude=torch.arange(2)), head.sample(input)))


@pytest.mark.parametrize("fill", [0, 10**9])
def test_a_damaged_tree_raises(cpu, fill):
    head, input = HierarchicalSigmoid(3, 9), torch.randn(2, 3)
    for buffer in head.buffers():
        buffer.fill_(fill)
    for call in (lambda x: head(x, torch.arange(2)), head.log_prob, head.predict, head.sample):
        with pytest.raises(ValueError, match="damaged"):
            call(input)


def test_loading_restores_the_tree_and_leaves_the_callers_alone():
    mine, saved = Tree.complete(9), HierarchicalSigmoid(3, 9, tree=chain(9))
    head = HierarchicalSigmoid(3, 9, tree=mine)
    head.load_state_dict(saved.state_dict())
    assert head.tree.depths.max() == 8 and mine.depths.max() == 4


@each_head
def test_meta_head_keeps_its_structure_through_to_empty(kind):
    head = HEADS[kind](3, 9, device="meta")
    assert head(torch.empty(2, 3, device="meta"), torch.empty(2, dtype=torch.int64, device="meta")).is_meta
    head.to_empty(device="cpu").reset_parameters()
    assert_close(head(torch.randn(3)).exp().sum(), torch.tensor(1.0))


@each_head
def test_bad_input(cpu, kind):
    head, input = HEADS[kind](3, 9), torch.zeros(2, 3)
    for training in (True, False):
        with pytest.raises(IndexError, match=r"target must be in \[0, 9\), got 9"):
            head.train(training)(input, torch.tensor([0, 9]))
    with pytest.raises(IndexError, match="exclude"):
        head.topk(input, 2, exclude=torch.tensor([9]))
    for size in (-1, 2**40):
        with pytest.raises(ValueError, match="k must"):
            head.topk(input, size)
        with pytest.raises(ValueError, match="num_samples must"):
            head.sample(input, size)
    with pytest.raises(ValueError, match="reduction"):
        HEADS[kind](3, 9, reduction="average")
