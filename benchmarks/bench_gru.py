"""The GRU family against PyTorch's layers, ONNX Runtime and plain loops. The input size is H."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

from torch_ops import GRU, GRUCell, gru_unit

from .harness import (
    Call,
    Settings,
    TrainingStep,
    compare,
    eager_and_compiled,
    medians,
    report_at_most,
    wanted,
)

Shape = tuple[int, int, int]  # steps, N, H

# The targets for training against nn.GRU, and for inference against ONNX Runtime.
TARGETS = {
    (100, 1, 64): (20, 1.2),
    (50, 16, 64): (8, 1.5),
    (50, 32, 128): (3, 2),
    (35, 64, 256): (1.6, 1.3),
    (35, 128, 512): (1.15, 1),
}
ODD_SHAPES = [
    (20, 7, 1),
    (20, 7, 7),
    (40, 13, 50),
    (30, 20, 300),
    (20, 1, 1024),
    (8, 32, 1024),
    (3, 100_000, 7),
]


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device=Settings.device, dtype=Settings.dtype).requires_grad_()


def placed(module: Any) -> Any:
    return module.to(Settings.device, Settings.dtype)


def check_agreement(ours: Tensor, theirs: Tensor) -> None:
    # cuDNN multiplies float32 in TF32, and PyTorch keeps a half state in half precision.
    exact = Settings.device == "cpu" and Settings.dtype.itemsize >= 4
    assert_close(ours, theirs, rtol=0, atol=1e-4 if exact else 0.1)


def twins(ours: type, theirs: type, size: int) -> tuple[Any, Any]:
    pair = placed(ours(size, size)), placed(theirs(size, size))
    pair[0].load_state_dict(pair[1].state_dict())
    return pair


def training(layer: nn.Module, input: Tensor, **extras: Any) -> TrainingStep:
    return TrainingStep(lambda: layer(input, **extras)[0].sum(), [input, *layer.parameters()])


def inference(layer: nn.Module, *inputs: Tensor, **extras: Any) -> Call:
    return torch.no_grad()(lambda: layer(*inputs, **extras))


def forward_flops(shape: Shape) -> float:
    steps, count, size = shape
    return 12 * steps * count * size**2


def onnx_call(layer: nn.GRU, input: Tensor) -> Call:
    """ONNX Runtime's GRU operator with the layer's weights as constants, so that it packs them only once."""
    import onnx

    def reordered(tensor: Tensor) -> Tensor:
        reset, update, candidate = tensor.detach().chunk(3)
        return torch.cat([update, reset, candidate])

    weight_ih, weight_hh, *biases = map(reordered, layer.parameters())
    constants = {"W": weight_ih, "R": weight_hh, "B": torch.cat(biases)}
    node = onnx.helper.make_node(
        "GRU", ["X", *constants], ["Y"], hidden_size=layer.hidden_size, linear_before_reset=1
    )
    ends = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "XY"]
    tensors = [onnx.numpy_helper.from_array(value[None].numpy(), name) for name, value in constants.items()]
    graph = onnx.helper.make_graph([node], "gru", ends[0], ends[1], tensors)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 14)], ir_version=8)
    return in_onnx_runtime(model, input)


def in_onnx_runtime(model: Any, input: Tensor) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a call, but not into the other contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: input.detach().numpy()}
    return lambda: session.run(None, feed)[0]


def against_pytorch(shape: Shape, target: float) -> None:
    ours, theirs = twins(GRU, nn.GRU, shape[2])
    input, flops = random(*shape), forward_flops(shape)
    check_agreement(ours(input)[0], theirs(input)[0])
    compare(
        f"training {shape}", training(ours, input), {"nn.GRU": training(theirs, input)}, target, 3 * flops
    )
    compare(f"inference {shape}", inference(ours, input), {"nn.GRU": inference(theirs, input)}, 1, flops)


def against_onnx_runtime(shape: Shape, target: float) -> None:
    name = f"ONNX Runtime {shape}"
    if not wanted(name) or (Settings.device, Settings.dtype) != ("cpu", torch.float32):
        return
    ours, theirs = twins(GRU, nn.GRU, shape[2])
    input = random(*shape)
    try:
        peer = onnx_call(theirs, input)
    except ImportError:
        return print(f"{name:46} skipped: needs `pip install onnx onnxruntime`")
    check_agreement(ours(input)[0], torch.from_numpy(peer()[:, 0]))
    # PyTorch's threads spin for a while after a call, and would take a core from the peer. So each contender
    # is timed on its own, with its threads awake.
    times = [medians({"call": call})["call"] for call in (inference(ours, input), peer)]
    ratio = times[1] / times[0]
    print(
        f"{name:46} {times[0] * 1e3:9.3f} ms  ONNX Runtime {times[1] * 1e3:9.3f} ms {ratio:7.2f}x  "
        f"target {target:g}x {'met' if ratio >= target else 'MISSED'}"
    )


def exported(shape: Shape) -> None:
    """Both layers through `torch.onnx.export`, with dynamic sizes. That of `nn.GRU` takes many seconds."""
    if not wanted(name := f"exported to ONNX {shape}") or (Settings.device, Settings.dtype) != (
        "cpu",
        torch.float32,
    ):
        return
    input = random(*shape).detach()
    dynamic = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)]
    programs: list[Any] = [
        torch.onnx.export(layer.eval(), (input,), dynamic_shapes=dynamic, verbose=False)
        for layer in twins(GRU, nn.GRU, shape[2])
    ]
    ours, theirs = (in_onnx_runtime(program.model_proto, input) for program in programs)
    check_agreement(torch.from_numpy(ours()), torch.from_numpy(theirs()))
    compare(name, ours, {"nn.GRU": theirs}, 1)


def cost_of_variants(shape: Shape) -> None:
    steps, count, size = shape
    standard, input = placed(GRU(size, size)), random(*shape)
    nearly_full = torch.full((count,), steps).index_fill(0, torch.tensor(0), steps - 1)
    variants: dict[str, tuple[nn.Module, dict[str, Tensor]]] = {
        "standard": (standard, {}),
        "reset_after=False": (placed(GRU(size, size, reset_after=False)), {}),
        "other activations": (placed(GRU(size, size, activation="relu", gate_activation="hard_sigmoid")), {}),
        "lengths": (standard, {"lengths": nearly_full}),
        "reset": (standard, {"reset": torch.rand(steps, count, device=Settings.device) < 0.1}),
    }
    for mode, make_call in (("training", training), ("inference", inference)):
        if wanted(f"variants, {mode} {shape}"):
            times = medians(
                {name: make_call(layer, input, **extras) for name, (layer, extras) in variants.items()}
            )
            for name in list(variants)[1:]:
                report_at_most(f"{name}, {mode} {shape}", times[name] / times["standard"], 1.2)


def ragged(shape: Shape) -> None:
    steps, count, size = shape
    if not wanted(name := f"ragged {shape}"):
        return
    ours, theirs = twins(GRU, nn.GRU, size)
    input, lengths = random(*shape), (steps * torch.rand(count) ** 3).long() + 1

    def packed() -> Tensor:
        return theirs(pack_padded_sequence(input, lengths, enforce_sorted=False))[1]

    check_agreement(ours(input, lengths=lengths)[1], packed())
    step = TrainingStep(lambda: ours(input, lengths=lengths)[1].sum(), [input, *ours.parameters()])
    compare(name, step, {"packed": TrainingStep(lambda: packed().sum(), [input, *theirs.parameters()])}, 1)
    times = medians({"ragged": step, "full": training(ours, input)})
    print(
        f"  {lengths.sum() / (steps * count):.0%} of the steps take "
        f"{times['ragged'] / times['full']:.0%} of the time"
    )


def plain_unit(input: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    size = hidden.shape[1]
    gate_weight, candidate_weight = weight.flatten().split(2 * size * size)
    for_gates, for_candidate = (input + bias).split(2 * size, 1)
    update, reset = torch.addmm(for_gates, hidden, gate_weight.view(size, -1)).sigmoid().chunk(2, 1)
    candidate = torch.addmm(for_candidate, reset * hidden, candidate_weight.view(size, -1)).tanh()
    return torch.lerp(candidate, hidden, update)


def unit(count: int, size: int, target: float) -> None:
    if not wanted(name := f"gru_unit {count, size}"):
        return
    weight = (random(size, 3 * size).detach() / size**0.5).requires_grad_()
    leaves = random(count, 3 * size), random(count, size), weight, random(1, 3 * size)

    def step(function: Callable[..., Tensor]) -> TrainingStep:
        return TrainingStep(lambda: function(*leaves).sum(), leaves)

    check_agreement(gru_unit(*leaves).hidden, plain_unit(*leaves))
    ours = TrainingStep(lambda: gru_unit(*leaves).hidden.sum(), leaves)
    compare(name, ours, eager_and_compiled(plain_unit, step), target, 18 * count * size**2)


def streaming(count: int, size: int) -> None:
    cell, theirs = twins(GRUCell, nn.GRUCell, size)
    input, state = random(count, size), random(count, size)
    check_agreement(cell(input, state), theirs(input, state))
    with torch.no_grad():
        baseline: dict[str, Call] = {"nn.GRUCell": functools.partial(theirs, input, state)}
        compare(f"one step, GRUCell {count, size}", functools.partial(cell, input, state), baseline, 1)
        layer = functools.partial(placed(GRU(size, size)), input[None], state[None])
        compare(f"one step, GRU {count, size}", layer, baseline, 1)
    steps = [
        TrainingStep(lambda m=module: m(input, state).sum(), [input, state, *module.parameters()])  # type: ignore[misc]
        for module in (cell, theirs)
    ]
    compare(f"one step, training {count, size}", steps[0], {"nn.GRUCell": steps[1]}, 1)


def against_graphed_loop(shape: Shape) -> None:
    """`reset_after=False`, which cuDNN does not have, against a loop that is captured in CUDA graphs."""
    if not wanted(name := f"graphed loop {shape}"):
        return
    size = shape[2]
    layer, input = placed(GRU(size, size, reset_after=False)), random(*shape)

    def loop(input: Tensor, weight_ih: Tensor, weight_hh: Tensor, bias_ih: Tensor, bias_hh: Tensor) -> Tensor:
        gate_weight, candidate_weight = weight_hh.t().split(2 * size, 1)
        states = [input.new_zeros(input.shape[1:])]
        for projected in F.linear(input, weight_ih, bias_ih + bias_hh):
            for_gates, for_candidate = projected.split(2 * size, 1)
            reset, update = torch.addmm(for_gates, states[-1], gate_weight).sigmoid().chunk(2, 1)
            candidate = torch.addmm(for_candidate, reset * states[-1], candidate_weight).tanh()
            states.append(torch.lerp(candidate, states[-1], update))
        return torch.stack(states[1:])

    leaves = (input, *layer.parameters())
    graphed: Any = torch.cuda.make_graphed_callables(loop, leaves)
    check_agreement(layer(input)[0], graphed(*leaves))
    compare(
        name, training(layer, input), {"graphed": TrainingStep(lambda: graphed(*leaves).sum(), leaves)}, 3
    )


def main() -> None:
    on_cpu = Settings.device == "cpu"
    for shape in (*TARGETS, *ODD_SHAPES):
        if wanted(f"training {shape}") or wanted(f"inference {shape}"):
            against_pytorch(shape, TARGETS[shape][0] if on_cpu and shape in TARGETS else 1)
    for shape, (_, target) in TARGETS.items():
        against_onnx_runtime(shape, target)
        exported(shape)
    for shape in TARGETS:
        if on_cpu:
            cost_of_variants(shape)
        elif shape[2] <= 128:
            against_graphed_loop(shape)
    for shape in [(50, 32, 128), (35, 64, 256)]:
        ragged(shape)
    for count, size, target in [
        (1, 32, 2),
        (32, 128, 2),
        (128, 512, 1.2),
        (7, 50, 1),
        (1, 1024, 1),
        (100_000, 7, 1),
    ]:
        unit(count, size, target)
    for count, size in [(1, 64), (1, 1024), (8, 300), (64, 256)]:
        streaming(count, size)
