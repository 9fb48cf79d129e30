"""Takes a model out of the library, by each route, and compares it there with what it gives here."""

import io

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import torch_ops


class Serving(torch.nn.Module):
    """A model whose forward pass is `call(layer, *inputs)`."""

    def __init__(self, layer, call=lambda layer, *inputs: layer(*inputs)):
        super().__init__()
        self.layer = layer
        self.call = call
        self.eval()

    def forward(self, inputs):
        return tuple(tree_leaves(self.call(self.layer, *inputs)))


def dynamic_shapes(example, others):
    """Each dimension in which some other input differs from the example must stay dynamic."""
    shapes = [{} for _ in example]
    for other in others:
        for shape, tensor, other_tensor in zip(shapes, example, other, strict=True):
            differing = [dim for dim, size in enumerate(tensor.shape) if size != other_tensor.shape[dim]]
            shape.update(dict.fromkeys(differing, torch.export.Dim.DYNAMIC))
    return (tuple(shapes),)


def assert_same_results(run, model, all_inputs):
    for inputs in all_inputs:
        with torch.no_grad():
            actual, expected = tuple(run(inputs)), model(inputs)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def in_onnx_runtime(program):
    """The exported program as a function of a tuple of tensors."""
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    names = [value.name for value in session.get_inputs()]

    def run(inputs):
        feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return tree_map(torch.from_numpy, tuple(session.run(None, feed)))

    return run


def to_onnx(model, example, others=()):
    pytest.importorskip("onnxscript")
    return torch.onnx.export(model, (example,), dynamic_shapes=dynamic_shapes(example, others), verbose=False)


def check_onnx(model, example, *others):
    """`model` is a `Serving`, and the rest are tuples of inputs. Returns the ONNX program."""
    program = to_onnx(model, example, others)
    assert {node.domain for node in program.model.graph.all_nodes()} == {""}
    assert_same_results(in_onnx_runtime(program), model, (example, *others))
    return program


def to_portable(model, example, others=()):
    with torch_ops.use_backend("aten"):
        return torch.export.export(model, (example,), dynamic_shapes=dynamic_shapes(example, others))


def check_portable(model, example, *others):
    """The same for a program of PyTorch's own operators, once it has been saved and loaded."""
    torch.export.save(to_portable(model, example, others), file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue()))
    for part in program.graph_module.modules():
        assert not [node for node in part.graph.nodes if "torch_ops" in str(node.target)]
    assert_same_results(program.module(), model, (example, *others))
    return program
