"""`python -m benchmarks [OPERATOR ...]` runs `main()` of each `bench_OPERATOR.py`."""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

import torch

import torch_ops

from .chart import draw_headlines
from .harness import Settings, copy_rate, product_rate, ratios


def main() -> None:
    known = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("operators", nargs="*", help=f"any of: {', '.join(known)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "float64", "bfloat16", "float16"], default="float32")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent on each row")
    parser.add_argument("--only", default="", help="a regular expression that chooses rows by name")
    parser.add_argument("--no-compile", action="store_true", help="skip the compiled baselines")
    parser.add_argument("--chart", type=Path, help="saves the headline rows of this run as an image")
    options = parser.parse_args()
    if unknown := set(options.operators) - set(known):
        parser.error(f"unknown operator {', '.join(sorted(unknown))}; choose from {', '.join(known)}")

    Settings.device, Settings.dtype = options.device, getattr(torch, options.dtype)
    Settings.seconds, Settings.only, Settings.compile = options.seconds, options.only, not options.no_compile
    # Inductor's cache does not tell vector widths apart, and code for another width reads out of bounds.
    cache = Path(tempfile.gettempdir(), f"torchinductor_{torch.backends.cpu.get_cpu_capability()}")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache))
    torch.set_num_threads(options.threads)
    machine = (
        torch.cuda.get_device_name() if options.device == "cuda" else torch.backends.cpu.get_cpu_capability()
    )
    print(f"PyTorch {torch.__version__}, {machine}, {options.threads} threads, {options.dtype}, ", end="")
    print(f"back end {torch_ops.backend(options.device)}")
    rates = (
        f"{product_rate(getattr(torch, name)) / 1e9:.0f} GFLOP/s in {name}"
        for name in ("float32", "bfloat16")
    )
    print(f"Matrix products {' and '.join(rates)}, copies {copy_rate() / 1e9:.1f} GB/s", flush=True)
    for operator in options.operators or known:
        print(f"\n{operator}")
        torch.manual_seed(0)
        importlib.import_module(f"benchmarks.bench_{operator}").main()
    if options.chart:
        draw_headlines(ratios, options.chart)


if __name__ == "__main__":
    main()
