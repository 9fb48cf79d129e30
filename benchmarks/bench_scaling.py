"""How each operator on the CPU would fare on many cores, and on ten times the examples.

The serial share is the part of a step's processor time that the second of two threads has no equal of: Python,
serial sections and uneven parts. With a share of s, no number of cores is more than 1 / s times as fast as one.
"""

import os
import statistics
import subprocess
import sys
import time

import torch

from .harness import Call, Settings, medians, peak_bytes, wanted
from .steps import OVER_ALL_CLASSES, STEPS

SHAPE, SMALLER_SHAPE = (4096, 256, 200_000), (512, 128, 50_000)
HEAVY = {*OVER_ALL_CLASSES, "in-batch negatives"}  # N x V or N x N logits


def serial_share(step: Call) -> float:
    def once() -> float:
        own, both = time.thread_time(), time.process_time()
        step()
        own, both = time.thread_time() - own, time.process_time() - both
        return abs(2 * own - both) / both

    deadline, shares = time.perf_counter() + Settings.seconds, [once() for _ in range(3)]
    while time.perf_counter() < deadline:
        shares.append(once())
    return statistics.median(shares)


def peak_on(threads: int, step: Call) -> float:
    torch.set_num_threads(threads)
    step()  # It starts the threads.
    peak = peak_bytes(step)
    torch.set_num_threads(2)
    return peak


def report() -> None:
    torch.set_num_threads(2)
    print(f"{'':36}{'step':>11}{'serial':>8}{'peak on 2 / 16 threads':>26}{'10 N: time':>13}{'peak':>11}")
    for name in filter(wanted, STEPS):
        examples, features, classes = SMALLER_SHAPE if name in HEAVY else SHAPE
        step, larger = (STEPS[name](count, features, classes) for count in (examples, 10 * examples))
        times = medians({"usual": step, "larger": larger})
        few, many = peak_on(2, step), peak_on(16, step)
        print(
            f"{name:36}{times['usual'] * 1e3:8.2f} ms{serial_share(step):8.0%}{few / 1e6:14.1f} /{many / 1e6:7.1f} MB"
            f"{times['larger'] / times['usual']:12.1f}x{peak_on(2, larger) / 1e6:8.1f} MB",
            flush=True,
        )


def main() -> None:
    if Settings.device != "cpu":
        return print("This is about the CPU's threads.")
    options = [str(Settings.dtype).removeprefix("torch."), Settings.only, str(Settings.seconds)]
    # A thread that spins while it waits would count as working.
    passive = os.environ | {"OMP_WAIT_POLICY": "passive"}
    subprocess.run([sys.executable, "-m", __name__, *options], env=passive, check=True)


if __name__ == "__main__":
    Settings.dtype, Settings.only, Settings.seconds = (
        getattr(torch, sys.argv[1]),
        sys.argv[2],
        float(sys.argv[3]),
    )
    torch.manual_seed(0)
    report()
