"""The exact softmax, and the other passes over a whole table."""

import importlib.util
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ops
from torch_ops.ops.product import product

from . import plain_losses as plain
from .harness import (
    Call,
    Settings,
    TrainingStep,
    compare,
    eager_and_compiled,
    medians,
    peak_bytes,
    report_at_most,
    wanted,
)

# (N, D, V), and the targets in float32 and in halves. The last two are odd shapes between the others.
SHAPES = {
    (8192, 64, 12_000): (3, 2),
    (1024, 128, 100_000): (2.5, 1.6),
    (1024, 576, 49_152): (2, 1.25),
    (3001, 50, 30_011): (3, 2),
    (777, 300, 50_257): (2, 1.25),
}
PRECISIONS = ("float32", "bfloat16", "autocast")
M = (1024, 128, 100_000)


class Layer:
    """An input, a table without a bias, and Zipf targets."""

    def __init__(self, shape: tuple[int, int, int], precision: str, is_frozen: bool = False) -> None:
        examples, features, classes = shape
        dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        self.input = torch.randn(examples, features, device=Settings.device, dtype=dtype, requires_grad=True)
        self.weight = torch.randn(classes, features, device=Settings.device, dtype=dtype).div_(features**0.5)
        self.weight.requires_grad_(not is_frozen)
        self.target = plain.draw(plain.zipf(classes).cumsum(0), examples)
        self.is_autocast = precision == "autocast"
        self.operands = torch.float32 if precision == "float32" else torch.bfloat16
        self.flops = (4.0 if is_frozen else 6.0) * examples * features * classes

    def step(self, loss: Callable[..., Tensor], **options: Any) -> TrainingStep:
        def forward() -> Tensor:
            with torch.autocast(Settings.device, torch.bfloat16, enabled=self.is_autocast):
                return loss(self.input, self.weight, self.target, **options)

        return TrainingStep(forward, [self.input, self.weight])

    def results(self, step: Call) -> list[Tensor]:
        loss = step().detach()
        return [loss, *(leaf.grad for leaf in (self.input, self.weight) if leaf.grad is not None)]


def assert_agree(layer: Layer, ours: Call, baseline: Call) -> None:
    tolerance = 1e-4 if layer.operands == torch.float32 else 2e-2
    for result, expected in zip(layer.results(ours), layer.results(baseline), strict=True):
        assert (result - expected).float().norm() <= tolerance * expected.float().norm()


def finished(call: Call) -> None:
    float(call().detach())  # It waits for a GPU.


def fastest(calls: dict[str, Call]) -> dict[str, Call]:
    """The best of a baseline's settings, by one run of each."""
    times = {name: timeit.timeit(partial(finished, call), number=1) for name, call in calls.items()}
    best = min(times, key=times.__getitem__)
    return {best: calls[best]}


def plain_loss(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(input, weight).float(), target)


def chunked_loss(input: Tensor, weight: Tensor, target: Tensor, size: int) -> Tensor:
    if torch.is_autocast_enabled(Settings.device):  # It does not follow autocast by itself.
        input, weight = input.bfloat16(), weight.bfloat16()
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=size, chunking_method=None)
    return F.linear_cross_entropy(input, weight, target, options=options)


def bench_loss(shape: tuple[int, int, int], precision: str, is_frozen: bool) -> None:
    name = f"cross-entropy {','.join(map(str, shape))} {precision}{' frozen' * is_frozen}"
    if not wanted(name):
        return
    layer = Layer(shape, precision, is_frozen)
    ours, baselines = layer.step(torch_ops.linear_cross_entropy), eager_and_compiled(plain_loss, layer.step)
    assert_agree(layer, ours, baselines["eager"])
    if hasattr(F, "linear_cross_entropy"):  # Since PyTorch 2.13.
        baselines |= {f"chunks {size}": layer.step(chunked_loss, size=size) for size in (128, 512)}
    target = SHAPES[shape][precision != "float32"] if Settings.device == "cpu" else 1
    compare(name, ours, fastest(baselines), target, layer.flops, dtype=layer.operands)


def entropy_loss(input: Tensor, weight: Tensor, target: Tensor, bonus: float) -> Tensor:
    log_probs, entropy = torch_ops.linear_log_probs(input, weight, target)
    return -(log_probs + bonus * entropy).mean() if bonus else -log_probs.mean()


def bench_options(precision: str) -> None:
    if not wanted(f"options {precision}"):
        return
    layer, loss = Layer(M, precision), torch_ops.linear_cross_entropy
    half_ignored = layer.target.masked_fill(torch.arange(M[0], device=Settings.device) % 2 == 0, -100)
    times = medians(
        {
            "plain": layer.step(loss),
            "smoothing": layer.step(loss, label_smoothing=0.1),
            "z-loss": layer.step(loss, z_loss=1e-4),
            "class weights": layer.step(partial(loss, weight=torch.rand(M[2], device=Settings.device))),
            "softcap": layer.step(loss, softcap=30.0),
            "ignored": layer.step(lambda input, weight, _: loss(input, weight, half_ignored)),
            "half": layer.step(lambda input, weight, target: loss(input[1::2], weight, target[1::2])),
            "log-probs": layer.step(entropy_loss, bonus=0.0),
            "entropy": layer.step(entropy_loss, bonus=0.01),
        }
    )
    for option, without in [
        ("smoothing", "plain"),
        ("z-loss", "plain"),
        ("class weights", "plain"),
        ("entropy", "log-probs"),
        ("ignored", "half"),
    ]:
        report_at_most(f"options {precision}: {option} over {without}", times[option] / times[without], 1.1)
    print(f"{f'options {precision}: softcap over plain':46} {times['softcap'] / times['plain']:9.3f} x")


def bench_log_probs(shape: tuple[int, int, int], precision: str, is_frozen: bool) -> None:
    name = f"log-probs {','.join(map(str, shape))} {precision}{' frozen' * is_frozen}"
    if not wanted(name):
        return
    layer = Layer(shape, precision, is_frozen)
    ours = layer.step(entropy_loss, bonus=0.0)
    baselines: dict[str, Call] = {"eager": layer.step(plain_loss)}
    if importlib.util.find_spec("trl") and importlib.util.find_spec(
        "datasets"
    ):  # Its backward pass imports that.
        from trl.kernels import ChunkedLogProbFunction

        def trl_loss(input: Tensor, weight: Tensor, target: Tensor, size: int) -> Tensor:
            results = ChunkedLogProbFunction.apply(
                input, weight, None, target, 1.0, size, None, 1.0, ("entropy",)
            )
            return -results[0].mean()

        baselines = fastest({f"TRL {size}": layer.step(trl_loss, size=size) for size in (2048, 8192)})
    assert_agree(layer, ours, *baselines.values())
    compare(name, ours, baselines)


def bench_memory(precision: str, is_frozen: bool) -> None:
    """Beyond the gradients and a copy of the input."""
    name = f"memory 32768,32,256000 {precision}{' frozen' * is_frozen}"
    if not wanted(name) or Settings.device != "cpu":
        return
    layer = Layer((32_768, 32, 256_000), precision, is_frozen)
    table = 0 if is_frozen else layer.weight.nbytes
    extra = peak_bytes(layer.step(torch_ops.linear_cross_entropy)) - 2 * layer.input.nbytes - table
    report_at_most(name, extra / 1e6, round(64 + (not is_frozen) * 8 * layer.weight.numel() / 1e6), "MB")


def bench_gpu_memory() -> None:
    name = "memory 16384,1024,50257 autocast, over compiled"
    if wanted(name) and Settings.device == "cuda":
        layer = Layer((16_384, 1024, 50_257), "autocast")
        ours, baselines = (
            layer.step(torch_ops.linear_cross_entropy),
            eager_and_compiled(plain_loss, layer.step),
        )
        compare("cross-entropy 16384,1024,50257 autocast", ours, baselines, 1)
        report_at_most(name, peak_bytes(ours) / min(map(peak_bytes, baselines.values())), 0.2)


def bench_error(precision: str) -> None:
    """The norm of the error against float64, over plain PyTorch's."""
    if not wanted(f"error {precision}"):
        return
    layer = Layer((1000, 128, 20_000), precision)
    layer.input.detach().mul_(3)
    ours, theirs = (layer.results(layer.step(loss)) for loss in (torch_ops.linear_cross_entropy, plain_loss))
    leaves = [leaf.detach().double().requires_grad_() for leaf in (layer.input, layer.weight)]
    loss = F.cross_entropy(F.linear(*leaves), layer.target)
    exact = [loss.detach(), *torch.autograd.grad(loss, leaves)]
    for part, mine, other, expected in zip(("loss", "grad_input", "grad_weight"), ours, theirs, exact):
        report_at_most(
            f"error {precision}: {part}", float((mine - expected).norm() / (other - expected).norm()), 1
        )


def bench_products() -> None:
    for dtype in (torch.float32, torch.bfloat16):
        square = torch.randn(2048, 2048, device=Settings.device, dtype=dtype)
        name = f"product 2048 square {str(dtype).removeprefix('torch.')}"
        compare(
            name, partial(product, square, square, dtype), {"torch.mm": partial(torch.mm, square, square)}
        )


def main() -> None:
    bench_products()
    for precision in PRECISIONS:
        for shape in SHAPES:
            bench_loss(shape, precision, is_frozen=False)
            bench_loss(shape, precision, is_frozen=True)
        bench_error(precision)
    for precision in PRECISIONS[:2]:
        bench_options(precision)
        for is_frozen in (False, True):
            bench_log_probs(M, precision, is_frozen)
            bench_log_probs((1024, 576, 49_152), precision, is_frozen)
            bench_memory(precision, is_frozen)
    bench_gpu_memory()
