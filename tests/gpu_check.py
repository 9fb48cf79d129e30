"""`make gpu-check`: builds, tests, sanitizes and benchmarks on a GPU, offline, within ten minutes."""

import importlib.util
import os
import shutil
import subprocess
import sys
import time

import torch

from torch_ops._build import compilers

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
RULES = "tests/test_device_rules.py"
BENCH = [sys.executable, "-m", "benchmarks", "--device", "cuda", "--seconds", "0.1", "--no-compile"]


def steps():
    """Name, command and seconds allowed."""
    workers = ["--numprocesses", str(min(os.cpu_count(), 8))] if importlib.util.find_spec("xdist") else []
    files = ["--ignore-glob=*test_example_*", "--ignore-glob=*test_*cuda.py", f"--ignore={RULES}"]
    yield "build", [sys.executable, "-m", "torch_ops"], 135
    # Autocast, a side stream, graph capture, waits and NCCL. A failed capture spoils its process, so it has its own.
    yield "rules", [*PYTEST, RULES, "-k", "cuda"], 50
    yield "tests", [*PYTEST, *workers, *files, "-k", "cuda"], 170
    folders = os.pathsep.join([str(compilers.find_nvcc().path.parent), *os.get_exec_path()])
    sanitizer = shutil.which("compute-sanitizer", path=folders) or "compute-sanitizer"
    for tool in ("memcheck", "racecheck"):
        command = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=torch_ops"]
        yield tool, [*command, *PYTEST, *files, "-m", "kernels", "-k", "cuda-native"], 70
    yield "benchmarks", BENCH, 100


def main():
    if not torch.cuda.is_available():
        return f"gpu-check needs a GPU, and PyTorch {torch.__version__} sees none."
    outcomes = {}
    for name, command, limit in steps():
        print(f"\n== {name}", flush=True)
        # PyTorch's caching allocator would hide accesses past a tensor's end from memcheck.
        environment = os.environ | ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name == "memcheck" else {})
        start = time.monotonic()
        try:
            status = subprocess.run(command, env=environment, timeout=limit).returncode
            outcome = "FAILED" if status else "passed"
        except (OSError, subprocess.TimeoutExpired) as error:
            outcome = f"FAILED: {error}"
        outcomes[name] = f"{outcome} ({time.monotonic() - start:.0f} s)"
    print("", *(f"{name:12}{outcome}" for name, outcome in outcomes.items()), sep="\n")
    return int(any("FAILED" in outcome for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
