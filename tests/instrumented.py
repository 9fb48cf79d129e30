"""Builds of the kernels for checking, which a pytest process loads in place of the CPU library.

TORCH_OPS_TEST_BUILD chooses one: "emulated" is the CUDA source run on the CPU, and "sanitized" is the CPU
source. Both have AddressSanitizer and UndefinedBehaviorSanitizer. "counted" is the first without them, for
large steps. To run any tests on one:

    python -m tests.instrumented emulated tests/test_rows.py
"""

import os
import subprocess
import sys
from pathlib import Path

from torch_ops._build import build, compilers, recipes

KIND = os.environ.get("TORCH_OPS_TEST_BUILD")
ROOT = Path(__file__).parent.parent
EMULATOR = tuple(sorted(ROOT.glob("tests/emulation/*.h")))
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize=vptr", "-fno-sanitize-recover=all")


def recipe(kind, root=recipes.CSRC):
    sanitizers = () if kind == "counted" else SANITIZERS
    checking = ("-O1", "-g1", *sanitizers)
    if kind == "sanitized":
        return recipes.Recipe("cpu", recipes.cpu_recipe().flags + checking, link_flags=SANITIZERS, root=root)
    emulation = ("-include", "cuda_emulator.h", "-DTORCH_OPS_EMULATED", "-Wno-unknown-pragmas")
    flags = recipes.host_flags("CPU") + checking + emulation
    return recipes.Recipe("cuda", flags, link_flags=sanitizers, root=root, extra_headers=EMULATOR)


def install():
    if KIND:
        chosen = recipe(KIND, Path(os.environ["TORCH_OPS_TEST_SOURCES"]))
        recipes.cpu_recipe = lambda: chosen


def run_python(kind, arguments, root=recipes.CSRC, lane_order="shuffled", **options):
    build.build(recipe(kind, root))
    # The sanitizer's runtime must be loaded first, and needs the C++ runtime to pass exceptions on.
    preload = [
        subprocess.check_output([*compilers.cxx_command(), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "TORCH_OPS_TEST_BUILD": kind,
        "TORCH_OPS_TEST_SOURCES": str(root),
        "TORCH_OPS_LANE_ORDER": lane_order,
        "LD_PRELOAD": "" if kind == "counted" else " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:alloc_dealloc_mismatch=0:"
        "malloc_context_size=0:max_malloc_fill_size=1048576:malloc_fill_byte=255",
    }
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, text=True, **options)


def run_pytest(kind, arguments, **options):
    # Capturing only Python's output lets a sanitizer's report through when it ends the process.
    return run_python(
        kind, ["-m", "pytest", "-q", "--capture=sys", "-p", "no:cacheprovider", *arguments], **options
    )


if __name__ == "__main__":
    order = os.environ.get("TORCH_OPS_LANE_ORDER", "shuffled")
    sys.exit(run_pytest(sys.argv[1], sys.argv[2:], lane_order=order).returncode)
