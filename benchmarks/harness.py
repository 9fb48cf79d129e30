"""Times contenders in turn within one run, and prints the ratio of their medians beside its target."""

import ctypes
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_ops.ops.product import product
from torch_ops.ops.summed_rows import release_recycled_memory

PRODUCT_LIMIT = 1.25
Call = Callable[[], Any]


class Settings:
    """Set from the command line."""

    device = "cpu"
    dtype = torch.float32
    seconds = 1.0  # spent on each comparison
    only = ""  # a regular expression that chooses rows by name
    compile = True


ratios: dict[str, float] = {}  # of the rows so far, by name


def wanted(name: str) -> bool:
    return re.search(Settings.only, name) is not None


def _clear(call: Call) -> None:
    """Frees a training step's gradients, which may be those that another contender left."""
    getattr(call, "clear", lambda: None)()


def _seconds(call: Call) -> float:
    _clear(call)
    if Settings.device == "cpu":
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    began.record()
    call()
    ended.record()
    ended.synchronize()
    return began.elapsed_time(ended) / 1e3


def medians(calls: dict[str, Call]) -> dict[str, float]:
    """Median seconds of each call. They take turns, so that a noisy machine slows all alike."""
    for call in calls.values():
        _seconds(call)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    deadline, rounds = time.perf_counter() + Settings.seconds, 0
    while rounds < 3 or time.perf_counter() < deadline:
        for name, call in calls.items():
            samples[name].append(_seconds(call))
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(call: Call) -> float:
    """The most memory that `call` adds to the process, the kernels' own scratch included."""
    _clear(call)
    if Settings.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    if sys.platform != "linux":
        return float("nan")

    def high_water_mark() -> int:
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

    release_recycled_memory(torch.empty(0))
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water_mark()
    call()
    return high_water_mark() - before


class TrainingStep:
    """Forward and backward of `loss()`, with the gradients of `leaves` set to None first."""

    def __init__(self, loss: Callable[[], Tensor], leaves: Iterable[Tensor]) -> None:
        self.loss, self.leaves = loss, list(leaves)

    def clear(self) -> None:
        for leaf in self.leaves:
            leaf.grad = None

    def __call__(self) -> Tensor:
        self.clear()
        loss = self.loss()
        loss.backward()
        return loss


def eager_and_compiled(function: Callable[..., Any], make_call: Callable[[Any], Call]) -> dict[str, Call]:
    """Baselines from `make_call(function)`. Inductor fails on some sparse graphs; eager then stands alone."""
    calls = {"eager": make_call(function)}
    if Settings.compile:
        torch.compiler.reset()
        try:
            compiled = make_call(torch.compile(function, dynamic=False))
            compiled()
            calls["compiled"] = compiled
        except Exception as error:
            print(f"  (the baseline does not compile: {type(error).__name__})")
    return calls


_product_rates: dict[torch.dtype, float] = {}


def product_rate(dtype: torch.dtype = torch.float32) -> float:
    """FLOP/s of a 2,048-square product by `torch.mm` or ours: the best yet, since a slow spell would flatter a call."""
    square = torch.randn(2048, 2048, device=Settings.device).to(dtype)

    def seconds(multiply: Callable[..., Tensor], matrix: Tensor) -> float:
        return min(_seconds(lambda: multiply(matrix, matrix)) for _ in range(3))

    contenders: list[Callable[..., Tensor]] = [torch.mm, lambda a, b: product(a, b, dtype)]
    faster = min(contenders, key=lambda multiply: seconds(multiply, square[:512, :512].contiguous()))
    _product_rates[dtype] = max(_product_rates.get(dtype, 0), 2 * 2048**3 / seconds(faster, square))
    return _product_rates[dtype]


def copy_rate() -> float:
    """Bytes copied per second."""
    source = torch.ones(2**26, device=Settings.device)
    target = source.clone()
    return source.nbytes / medians({"copy": lambda: target.copy_(source)})["copy"]


def compare(
    name: str,
    ours: Call,
    baselines: Mapping[str, Call],
    target: float | None = None,
    flops: float = 0,
    dtype: torch.dtype | None = None,
) -> float:
    """Prints one row, and returns how many times faster `ours` is than the best baseline.

    With `flops`, the work of its matrix products, the target also counts as met when the call is no slower
    than the baseline and within PRODUCT_LIMIT times what those products take at the best rate in `dtype`.
    """
    if not wanted(name):
        return float("nan")
    times = medians({"ours": ours, **baselines})
    best = min(baselines, key=times.__getitem__)
    ratio = ratios[name] = times[best] / times["ours"]
    over_limit = times["ours"] * product_rate(dtype or Settings.dtype) / flops if flops else float("inf")
    verdict = ""
    if target is not None:
        met = (
            "met"
            if ratio >= target
            else "at the limit"
            if ratio >= 1 and over_limit <= PRODUCT_LIMIT
            else "MISSED"
        )
        verdict = f"target {target:g}x {met}"
    memory = f"{peak_bytes(ours) / 1e6:.1f} / {peak_bytes(baselines[best]) / 1e6:.1f} MB"
    print(
        f"{name:46} {times['ours'] * 1e3:9.3f} ms  {best:>12} {times[best] * 1e3:9.3f} ms {ratio:7.2f}x  "
        f"{verdict:24} peak {memory}" + (f"  {over_limit:.2f}x its products" if flops else ""),
        flush=True,
    )
    return ratio


def report_at_most(name: str, value: float, limit: float, unit: str = "x") -> None:
    print(
        f"{name:46} {value:9.3f} {unit:3} target at most {limit:g} {'met' if value <= limit else 'MISSED'}",
        flush=True,
    )
