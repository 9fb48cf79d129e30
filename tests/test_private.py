"""What each of PyTorch's private names must go on meaning, and that the package uses them in two files alone."""

import ast
import copy
import re
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.testing import assert_close

from torch_ops._core import private

PRIVATE = re.compile(r"_[A-Za-z]\w*")
# Those of named tuples, one of transformers', and where a subclass of nn.Module keeps its own buffers.
ALLOWED = {"_asdict", "_fields", "_make", "_replace", "_is_hf_initialized", "_buffers"}


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield ast.unparse(node.slice).strip("'")


def foreign_private_names(tree, own):
    """With their lines. A hook that a subclass overrides, such as `_apply`, counts as the package's own."""
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute) and (
            node.attr not in own or ast.unparse(node).startswith("torch.")
        ):
            names = [node.attr]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            names = {ast.unparse(node.args[1]).strip("'")} - own
        elif isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            names = ".".join([getattr(node, "module", ""), *(alias.name for alias in node.names)]).split(".")
        yield from ((node.lineno, name) for name in names if PRIVATE.fullmatch(name))


def test_the_scan_finds_each_way_to_a_private_name():
    source = "import torch._a\nfrom torch import _b\nx._c\ngetattr(x, '_d')\ntorch._own\nx._own, x.__class__"
    assert sorted(foreign_private_names(ast.parse(source), {"_own"})) == list(
        enumerate(["_a", "_b", "_c", "_d", "_own"], 1)
    )


def test_no_other_file_uses_a_private_name():
    paths = [
        path
        for path in Path(private.__file__).parents[1].rglob("*.py")
        if not path.stem.startswith("private")
    ]
    trees = {path: ast.parse(path.read_text()) for path in paths}
    own = ALLOWED.union(*map(defined_names, trees.values()))
    assert len(trees) > 50
    assert not [
        f"{path}:{line}: {name}"
        for path, tree in trees.items()
        for line, name in foreign_private_names(tree, own)
    ]


def seen_by(run, question):
    """The answer to `question(tensor)` while `run(function, tensor)` calls the function."""
    answers = []

    def function(tensor):
        answers.append(question(tensor))
        return tensor.sum()

    run(function, torch.ones(2))
    return answers[-1]


def eagerly(function, tensor):
    return function(tensor)


def in_forward_mode(function, tensor):
    with forward_ad.dual_level():
        return function(tensor)


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (eagerly, (False, False)),
        (lambda function, tensor: torch.vmap(function)(tensor), (True, True)),
        (lambda function, tensor: torch.func.grad(function)(tensor), (True, True)),
        (in_forward_mode, (False, True)),
    ],
)
def test_transforms_are_noticed(run, expected):
    assert seen_by(run, lambda _: (private.is_under_torch_func(), private.is_transformed())) == expected


def test_batched_gradients_are_noticed():
    answers, input = [], torch.ones(2, requires_grad=True)
    output = input * 2
    output.register_hook(lambda _: answers.append(private.has_batched_gradients()))
    torch.autograd.grad(output, input, torch.ones(2), retain_graph=True)
    torch.autograd.grad(output, input, torch.eye(2), is_grads_batched=True)
    assert answers == [False, True]


def test_a_tracers_tensors_are_symbolic():
    assert not seen_by(eagerly, private.is_symbolic)
    assert seen_by(
        lambda function, tensor: make_fx(function, tracing_mode="fake")(tensor), private.is_symbolic
    )


def test_exporting_is_told_from_compiling():
    class Model(nn.Module):
        def forward(self, input):
            return input + private.is_exporting()

    input = torch.zeros(())
    assert torch.compile(Model(), backend="eager")(input) == Model()(input) == 0
    assert torch.export.export(Model(), (input,)).module()(input) == 1


def test_direct_apply_records_the_function():
    class Triple(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, tensor: 3 * tensor)

    input = torch.ones((), requires_grad=True)
    output = private.direct_apply(Triple)(input)
    assert "Triple" in output.grad_fn.name() and torch.autograd.grad(output, input) == (3,)


def test_a_function_stays_outside_the_compiler():
    inner = private.outside_the_compiler(lambda tensor: tensor + torch.compiler.is_compiling())
    assert torch.compile(lambda tensor: inner(tensor + 1), backend="eager")(torch.zeros(())) == 1


def test_autograd_is_switched_on_inside_a_kernel():
    def is_recorded():
        with torch.enable_grad():
            return (torch.ones(1, requires_grad=True) * 2).requires_grad

    @torch.library.custom_op("test_private::records", mutates_args=())
    def records(tensor: torch.Tensor) -> torch.Tensor:
        return torch.tensor([is_recorded(), private.with_autograd(is_recorded), is_recorded()])

    assert records(torch.ones(1)).tolist() == [False, True, False]


def test_an_assert_on_the_device_fails_for_false_alone():
    private.assert_on_device(torch.tensor(True))
    with pytest.raises(RuntimeError):
        private.assert_on_device(torch.tensor(False))


def test_sparse_tensors_are_made_and_read_without_a_copy():
    indices, values = torch.tensor([[2, 0, 2]]), torch.tensor([1.0, 2, 3])
    tensor = private.sparse_rows(indices, values, (4,))
    assert tensor.to_dense().tolist() == [2, 0, 4, 0] and not tensor.is_coalesced()
    assert [part.data_ptr() for part in private.sparse_parts(tensor)] == [
        indices.data_ptr(),
        values.data_ptr(),
    ]
    assert private.sparse_values(tensor).data_ptr() == values.data_ptr()
    assert private.sparse_rows(indices[:, 1:], values[1:], (4,), is_coalesced=True).is_coalesced()


def test_a_modules_buffers_are_what_its_dict_holds():
    module = nn.Module()
    module.register_buffer("table", torch.zeros(1))
    module._buffers["table"] = new = torch.ones(1)
    assert module.table is new and next(module.buffers()) is new


def test_the_version_counts_writes():
    tensor = torch.ones(2)
    before = private.version_of(tensor)
    tensor.sum()
    tensor[:1].add_(1)
    assert private.version_of(tensor) == before + 1


def test_knows_which_nodes_a_backward_pass_reaches():
    answers, input = [], torch.ones((), requires_grad=True)
    used, unused = input * 2, input * 3
    loss = used.square()
    loss.register_hook(lambda _: answers.extend(map(private.will_run_in_this_backward, nodes)))
    nodes = used.grad_fn, unused.grad_fn
    loss.backward()
    assert answers == [True, False]


def test_grad_mode_is_set():
    with torch.no_grad():
        private.set_grad_enabled(True)
        assert torch.is_grad_enabled()
        private.set_grad_enabled(False)
        assert not torch.is_grad_enabled()


def test_every_observer_of_a_step_is_noticed(monkeypatch):
    # Resizing a table, in any earlier test, leaves a hook on all optimizers.
    monkeypatch.setattr(sys.modules["torch.optim.optimizer"], "_global_optimizer_pre_hooks", OrderedDict())
    optimizer = torch.optim.SGD([torch.ones(1)])
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
        lambda _: torch.autograd.profiler.profile(),
    ):
        assert not private.is_step_observed(optimizer)
        with register(print):
            assert private.is_step_observed(optimizer)


def test_norms_and_products_of_lists():
    tensors = [torch.full((4,), 40000, dtype=torch.float16), torch.ones(9, dtype=torch.float16)]
    assert torch.stack(private.norm_of_each(tensors, 2, torch.float32)).tolist() == [80000, 3]
    private.multiply_each_(tensors, torch.tensor(0.5))
    assert [tensor[0] for tensor in tensors] == [20000, 0.5]


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1)], ids=["number", "tensor"])
@pytest.mark.parametrize(
    ("kind", "fused", "states", "options", "theirs"),
    [
        (torch.optim.SGD, private.fused_sgd_, [(3,)], dict(momentum=0.9), dict(momentum=0.9)),
        (torch.optim.Adagrad, private.fused_adagrad_, [(3,)], dict(eps=0.1), dict(eps=0.1)),
        (
            torch.optim.AdamW,
            private.fused_adamw_,
            [(3,), (3,), ()],
            dict(beta1=0.5, beta2=0.7, eps=0.1),
            dict(betas=(0.5, 0.7), eps=0.1),
        ),
    ],
)
def test_fused_steps_equal_the_public_optimizers(lr, kind, fused, states, options, theirs):
    param, states = torch.randn(3), [[torch.zeros(shape)] for shape in states]
    twin = copy.deepcopy(param)
    optimizer = kind([twin], lr=0.1, weight_decay=0.2, **theirs)
    for _ in range(3):
        twin.grad = torch.randn(3)
        fused([param], [twin.grad], *states, lr=lr, weight_decay=0.2, **options)
        optimizer.step()
    assert_close(param, twin)


def test_replaced_weights_of_a_recurrent_layer_are_gathered():
    layer = nn.GRU(1, 1)
    layer._parameters["bias_ih_l0"] = new = nn.Parameter(torch.ones(3))
    private.refresh_flat_weights(layer)
    assert layer._flat_weights[2] is new


def test_scan_carries_its_state():
    _, outputs = private.scan(
        lambda state, input: (state + input, state * input), torch.ones(1), torch.ones(3, 1)
    )
    assert outputs.flatten().tolist() == [1, 2, 3]


def test_run_while_tracing():
    calls = []

    @private.run_while_tracing
    def note():
        calls.append(None)

    compiled = torch.compile(lambda x: note() or x + 1, fullgraph=True, backend="eager")
    for _ in range(3):
        compiled(torch.zeros(1))
    assert len(calls) == 1
