"""For one step of each operator on CUDA: its launches and waits, and each kernel's size. It needs no GPU."""

import sys
from collections import Counter

import torch

from tests import instrumented
from torch_ops._build import recipes

from .gpu_work import compiled_kernels, work_of
from .harness import Call, Settings, wanted
from .steps import OVER_ALL_CLASSES, STEPS

SHAPES = {"M": (1024, 128, 100_000), "L": (4096, 256, 1_000_000)}


def emulated_step(name: str, examples: int, features: int, classes: int) -> Call:
    """The emulator visits every logit, and every weight at each of a GRU's steps. So those steps get less work."""
    if name in OVER_ALL_CLASSES:
        classes //= 100
    if name == "GRU":
        examples = max(examples // 16, 8)
    return STEPS[name](examples, features, classes)


def report() -> None:
    compiled = compiled_kernels(sorted(recipes.CSRC.glob("cuda/*.cu")))
    for name in STEPS:
        for label, shape in SHAPES.items():
            if not wanted(f"{name} {label}"):
                continue
            work = work_of(emulated_step(name, *shape))
            launches, calls, waits = len(work.launches), len(work.aten_calls), len(work.waits)
            print(f"{name} {label}: {launches} launches, {calls} ATen calls, {waits} waits")
            print(f"  ATen: {', '.join(work.aten_calls) or 'none'}")
            for (kernel, blocks), count in Counter(work.launches).items():
                line = f"  {count:2} x {kernel:56}"
                if kernel != "memset":
                    registers, spilled, width = compiled[kernel]
                    line += (
                        f"{blocks:7} blocks {registers:4} registers {spilled:4} B spilled {width:3} B loads"
                    )
                print(line.rstrip(), flush=True)


def main() -> None:
    dtype = str(Settings.dtype).removeprefix("torch.")
    instrumented.run_python("counted", ["-m", __name__, dtype, Settings.only], check=True)


if __name__ == "__main__":
    Settings.dtype, Settings.only = getattr(torch, sys.argv[1]), sys.argv[2]
    instrumented.install()
    torch.manual_seed(0)
    report()
