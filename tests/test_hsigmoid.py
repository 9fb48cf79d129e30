import functools
import math

import pytest
import torch
from torch.testing import assert_close

import torch_ops
from tests import golden_files
from tests.contract import FLOATS, OperatorContract, assert_accurate, assert_identical
from tests.tree_shapes import chain, fibonacci, random_tree
from torch_ops import Tree, hsigmoid_loss, paddle


def slow_losses(input, target, weight, bias, tree):
    losses = []
    for x, label in zip(input, target.tolist()):
        loss = x.sum() * 0 + weight.sum() * 0 + bias.sum() * 0
        nodes, bits = tree.paths(torch.tensor(label)) if label != -100 else ((), ())
        for node, bit in zip(nodes, bits):
            logit = x @ weight[node] + bias[node, 0]
            loss = loss - torch.sigmoid(logit if bit else -logit).log()
        losses.append(loss)
    return torch.stack(losses)


class TestCompleteTree(OperatorContract):
    differentiable = ("input", "weight", "bias")
    per_example = ("input", "target", "sample_weight")
    is_loss = inductor = True

    def arguments(self, examples, dtype):
        target = torch.randint(13, (examples,))
        target[1:2] = -100
        return {
            "input": torch.randn(examples, 7).to(dtype),
            "target": target,
            "weight": torch.randn(12, 7).to(dtype),
            "bias": torch.randn(12).to(dtype),
            "sample_weight": torch.rand(examples).to(dtype),
        }

    def call(self, **arguments):
        return hsigmoid_loss(**arguments, reduction="none")


class TestGivenTree(TestCompleteTree):
    inductor = False

    @pytest.fixture(autouse=True)
    def trees(self):
        self.on = {"cpu": Tree.huffman(fibonacci(13))}
        if torch.cuda.is_available():
            self.on["cuda"] = Tree.huffman(fibonacci(13)).cuda()

    def call(self, input, **arguments):
        tree = self.on["cuda" if getattr(input, "is_cuda", False) else "cpu"]
        return hsigmoid_loss(input, **arguments, tree=tree, reduction="none")


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(12))
def test_equals_a_slow_loop(device, seed):
    torch.manual_seed(seed)
    classes, features = [2, 3, 17, 64, 65, 100][seed % 6], [1, 7, 16, 50, 130][seed % 5]
    tree = [Tree.complete, random_tree, chain][seed % 3](classes)
    sparse, reduction, dtype = seed % 4 >= 2, ["mean", "sum", "none"][seed // 4], FLOATS[seed % 7 % 4]
    target = torch.randint(classes, (2, 3))
    target[0, 1] = -100
    shapes = (2, 3, features), (classes - 1, features), (classes - 1, 1)
    exact = [(torch.randn(shape) / 2).to(dtype).double().requires_grad_() for shape in shapes]
    scale = torch.rand(2, 3)

    losses = slow_losses(exact[0].flatten(0, 1), target.flatten(), *exact[1:], tree).view(2, 3) * scale
    expected = {"mean": losses.sum() / 5, "sum": losses.sum(), "none": losses}[reduction]
    used = tree.paths(target[target >= 0])[0].unique()
    input, weight, bias = leaves = [t.detach().to(device, dtype).requires_grad_() for t in exact]
    options = dict(tree=tree.to(device), sample_weight=scale.to(device), reduction=reduction, sparse=sparse)
    actual = hsigmoid_loss(input, target.to(device), weight, bias, **options)

    assert_accurate(actual, expected)
    grads = torch.autograd.grad(actual.sum(), leaves)
    for grad, wanted in zip(grads, torch.autograd.grad(expected.sum(), exact)):
        assert_accurate(grad, wanted)
    for grad in grads[1:]:
        assert grad.is_sparse == sparse
        assert not sparse or grad._indices()[0].tolist() == used[used >= 0].tolist()


@pytest.mark.kernels
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("make_tree", [Tree.complete, random_tree, chain])
def test_neighbours_that_share_a_path_count_as_if_apart(device, make_tree, sparse):
    tree, runs = make_tree(70).to(device), torch.tensor([1, 2, 40, 3, 1, 17, 5, 1, 1, 33, 4])
    target = torch.tensor([5, 69, 68, -100, 68, 0, 31, 5, 30, 66, -100]).repeat_interleave(runs).to(device)
    shapes = (len(target), 19), (69, 19), (69,), (len(target),)
    *leaves, upstream = (torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes)
    input, weight, bias = (leaf.requires_grad_() for leaf in leaves)

    def results(backend):
        with torch_ops.use_backend(backend):
            losses = hsigmoid_loss(input, target, weight, bias, tree=tree, reduction="none", sparse=sparse)
            return losses, *(grad.to_dense() for grad in torch.autograd.grad(losses, leaves, upstream))

    assert_close(results("native"), results("aten"))


@pytest.mark.kernels
def test_mean_over_more_examples_than_a_block_has_threads(device):
    input, weight = torch.randn(530, 2, device=device), torch.randn(1, 2, device=device)
    target = torch.randint(3, (530,), device=device)
    losses = hsigmoid_loss(input, target, weight, ignore_index=2, reduction="none")
    assert_close(hsigmoid_loss(input, target, weight, ignore_index=2), losses.sum() / (target != 2).sum())


@pytest.mark.kernels
@pytest.mark.parametrize("sparse", [False, True])
def test_ignored_examples_touch_nothing(device, sparse):
    input = torch.full((3, 4), torch.nan, device=device, requires_grad=True)
    weight = torch.randn(5, 4, device=device, requires_grad=True)
    target = torch.full((3,), -100, device=device)
    loss = hsigmoid_loss(input, target, weight, sample_weight=input.detach()[:, 0], sparse=sparse)
    loss.backward()
    assert loss == 0 and not input.grad.any() and not weight.grad.to_dense().any()
    assert not sparse or weight.grad._nnz() == 0


def test_sample_weight_has_a_gradient(device):
    input, weight, target = (
        torch.randn(4, 3, device=device),
        torch.randn(5, 3, device=device),
        torch.arange(4, device=device),
    )
    scale = torch.rand(4, device=device, requires_grad=True)
    hsigmoid_loss(input, target, weight, sample_weight=scale).backward()
    assert_close(scale.grad, hsigmoid_loss(input, target, weight, reduction="none") / 4)


def test_sparse_under_compile_breaks_the_graph_and_works(device):
    torch.compiler.reset()
    input, weight = torch.randn(4, 3, device=device), torch.randn(50, 3, device=device, requires_grad=True)

    def loss(input):
        return hsigmoid_loss(input.tanh(), torch.arange(4, device=device), weight, sparse=True) * 2

    (grad,) = torch.autograd.grad(torch.compile(loss, backend="aot_eager")(input), weight)
    assert_identical(grad, torch.autograd.grad(loss(input), weight)[0])


def test_sparse_cost_does_not_follow_the_table(device):
    rows = 2**40  # Touching even a bit per row would fail.
    weight = torch.ones(1, 8, device=device)[:, ::2].expand(rows, 4).requires_grad_()
    loss = hsigmoid_loss(
        torch.zeros(1, 4, device=device), torch.tensor([rows], device=device), weight, sparse=True
    )
    assert_close(loss.item(), 41 * math.log(2))
    assert torch.autograd.grad(loss, weight)[0]._nnz() == 41


def zero_model_losses(tree, device):
    classes = tree.num_classes
    input, weight = torch.zeros(classes, 1, device=device), torch.zeros(classes - 1, 1, device=device)
    return hsigmoid_loss(
        input, torch.arange(classes, device=device), weight, tree=tree.to(device), reduction="none"
    ).cpu()


def test_likelihood_is_exact(device):
    losses = zero_model_losses(Tree.huffman([4, 2, 1, 1]), device)
    assert_close(losses, torch.tensor([0.693147, 1.386294, 2.079442, 2.079442]))


def test_codes_longer_than_a_machine_word(device):
    tree = Tree.huffman(fibonacci(66))
    assert tree.depths.max() == 65
    assert_close(zero_model_losses(tree, device).max().item(), 45.054567, rtol=1e-6, atol=0)


def test_one_class_costs_nothing(device):
    assert zero_model_losses(Tree.complete(1), device).tolist() == [0]


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("logit", [2, 20, 80, 1e4])
def test_small_and_large_losses_keep_their_accuracy(device, dtype, logit):
    input = torch.full((2, 1), logit, dtype=dtype, device=device, requires_grad=True)
    losses = hsigmoid_loss(input, torch.arange(2, device=device), input.new_ones(1, 1), reduction="none")
    losses.sum().backward()
    tail, close = math.exp(-logit), dict(rtol=4 * torch.finfo(dtype).eps, atol=0)
    assert_close(losses.tolist(), [logit + math.log1p(tail), math.log1p(tail)], **close)
    assert_close(input.grad[:, 0].tolist(), [1 / (1 + tail), -tail / (1 + tail)], **close)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (ValueError, r"target must have shape \(3,\), got \(2,\)", dict(target=torch.tensor([0, 1]))),
        (IndexError, r"target must be in \[0, 6\), got 6", dict(target=torch.tensor([0, 6, 1]))),
        (IndexError, r"target must be in \[0, 6\), got -1", dict(target=torch.tensor([0, -1, 1]))),
        (TypeError, "target must have dtype", dict(target=torch.zeros(3, dtype=torch.int16))),
        (TypeError, "input must have the weight's dtype", dict(input=torch.zeros(3, 4).half())),
        (ValueError, "input must have shape", dict(input=torch.zeros(3, 5))),
        (ValueError, "bias must have shape", dict(bias=torch.zeros(6))),
        (ValueError, "weight must have 6 rows", dict(tree=Tree.complete(7))),
        (TypeError, "tree must be a Tree", dict(tree=[1, 2])),
        (ValueError, "reduction must be", dict(reduction="max")),
        (ValueError, "leaf", dict(weight=torch.zeros(5, 4, requires_grad=True) * 2, sparse=True)),
    ],
)
def test_bad_input(cpu, error, message, change):
    with pytest.raises(error, match=message):
        hsigmoid_loss(
            **dict(input=torch.zeros(3, 4), target=torch.arange(3), weight=torch.zeros(5, 4)) | change
        )


def assert_golden(case, loss_of, expected):
    leaves = {name: case[name].requires_grad_() for name in ("input", "weight", "bias") if name in case}
    loss = loss_of(**leaves)
    assert_close(loss, expected, rtol=0, atol=1e-11)
    for name, grad in zip(leaves, torch.autograd.grad(loss, list(leaves.values()), case["grad_output"])):
        assert_close(grad.to_dense(), case[f"grad_{name}"], rtol=0, atol=1e-11)


@pytest.mark.parametrize("name", golden_files.names("paddle_hsigmoid_*"))
def test_paddle_vectors(device, name):
    case = golden_files.load(name, device)
    paths = {key: case[key] for key in ("path_table", "path_code") if key in case}
    for sparse in (False, True):
        options = dict(label=case["label"], num_classes=case["num_classes"], is_sparse=sparse, **paths)
        assert_golden(case, functools.partial(paddle.hsigmoid_loss, **options), case["loss"])
    if name != "paddle_hsigmoid_custom_gap":  # Its paths are no tree.
        tree = (
            Tree.from_paths(case["class_path_table"], case["class_path_code"]).to(device) if paths else None
        )
        options = dict(target=case["label"][:, 0], tree=tree, reduction="none")
        exact = case["loss"] - case["pad_count"].double() * math.log(2) + case["clip_excess"]
        assert_golden(case, lambda **leaves: hsigmoid_loss(**leaves, **options)[:, None], exact)


class TestPaddleAdapter(OperatorContract):
    differentiable = ("input", "weight", "bias")
    per_example = ("input", "label")
    is_loss = True

    def arguments(self, examples, dtype):
        reals = {"input": (examples, 7), "weight": (10, 7), "bias": (10, 1)}
        return {name: torch.randn(shape).to(dtype) for name, shape in reals.items()} | {
            "label": torch.randint(11, (examples, 1))
        }

    def call(self, **arguments):
        return paddle.hsigmoid_loss(num_classes=11, **arguments)


def test_paddle_first_form_has_a_table_per_example(device):
    input, weight = torch.randn(3, 4, device=device), torch.randn(3, 5, 4, device=device, requires_grad=True)
    bias, label = torch.randn(1, 5, device=device), torch.tensor([[5], [0], [2]], device=device)
    actual = paddle.hsigmoid_loss(input, label, 6, weight, bias)
    expected = torch.cat(
        [paddle.hsigmoid_loss(input[i, None], label[i, None], 6, weight[i], bias.T) for i in range(3)]
    )
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual.sum(), weight), torch.autograd.grad(expected.sum(), weight))


def test_paddle_labels_are_checked(cpu):
    with pytest.raises(IndexError, match="label"):
        paddle.hsigmoid_loss(torch.zeros(1, 2), torch.tensor([[6]]), 6, torch.zeros(5, 2))
