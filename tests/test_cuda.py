"""Checks the CUDA kernels without a GPU, and the CPU kernels under sanitizers."""

import contextlib
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from tests import instrumented
from torch_ops._build import build, compilers, cuda, recipes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux and its sanitizer runtimes")

REGISTRATION = """
import sys, torch, torch_ops
def kernels(key):
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("torch_ops::"))
    return {name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)}
assert not kernels("CUDA")
torch.ops.load_library(sys.argv[1])
with torch_ops.use_backend("native"):
    torch_ops.backend("cpu")
print(*sorted(kernels("CPU") - kernels("CUDA")))
"""
# On a GPU these passes over the table are made of ATen's products, with `_chunk_sums` between them.
CPU_ONLY = {
    f"torch_ops::{name}"
    for name in (
        "_add_gradients",
        "_all_logits",
        "_quantile_classes",
        "_rank_counts",
        "_scan_table",
        "_search_codes",
        "_topk_logits",
    )
}


@pytest.fixture
def nvcc():
    try:
        return compilers.find_nvcc()
    except compilers.BuildError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where no launch can work")
def test_the_probe_reports_why_nothing_launches(nvcc, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(cuda, "visible_architectures", lambda: {86})
    monkeypatch.setenv("CXX", "env c++")  # A command of several words must get through to nvcc.
    with pytest.raises(
        compilers.BuildError, match=r"do not launch here: .*(driver|no CUDA-capable).*CUDA_HOME"
    ):
        cuda.load(0)


def machine_code_in(library):
    """The architectures in the ELF headers of a library's CUDA binaries. CUDA 13 moved them by a byte."""
    headers = re.findall(rb"\x7fELF.{14}\xbe\0.{30}", library.read_bytes(), re.DOTALL)
    return {header[48 if header[8] < 8 else 49] for header in headers}


def test_nvcc_builds_links_and_registers_every_kernel(nvcc):
    recipe = cuda.recipe_for(cuda.listed_architectures() or [80])  # `make matrix` lists more.
    library = build.build(recipe)
    assert machine_code_in(library) == set(recipe.target.architectures)
    command = [sys.executable, "-c", REGISTRATION, str(library)]
    assert set(subprocess.check_output(command, cwd=instrumented.ROOT, text=True).split()) == CPU_ONLY


def run(kind, arguments, **options):
    result = instrumented.run_pytest(kind, ["-x", *arguments], capture_output=True, **options)
    return result.returncode, result.stdout[-6000:] + result.stderr[:6000]


@pytest.mark.parametrize("lane_order", ["forward", pytest.param("reverse", marks=pytest.mark.thorough)])
def test_cuda_kernels_pass_under_emulation(lane_order):
    # Whether a bad argument is refused does not depend on the order.
    chosen = [] if lane_order == "forward" else ["-k", "not survives and not damaged"]
    status, report = run("emulated", ["-m", "kernels", *chosen], lane_order=lane_order)
    assert status == 0, report


@pytest.mark.thorough
def test_cpu_kernels_pass_under_sanitizers():
    status, report = run("sanitized", ["-m", "kernels"])
    assert status == 0, report


@pytest.mark.skipif(torch.cuda.is_available(), reason="compute-sanitizer has this job where there is a GPU")
@pytest.mark.thorough
def test_emulation_catches_a_missing_barrier_and_a_wrong_index(tmp_path):
    # The row engine alone builds quickly. The two faults are in different kernels, so one build shows both.
    root = tmp_path / "csrc"
    shutil.copytree(recipes.CSRC, root)
    for path in [*root.glob("ops/*.cpp"), *root.glob("cuda/*.cu")]:
        if path.stem not in ("runtime", "rows", "rows_memory", "table_gradient", "table_gradient_sort"):
            path.unlink()
    for name, right, wrong in [
        ("table_gradient_sort.cu", "earlier] = key;\n    __syncwarp();", "earlier] = key;"),
        ("rows.cu", "if (j < rows.width) logits", "if (j <= rows.width) logits"),
    ]:
        source = (root / "cuda" / name).read_text()
        assert source.count(right) == 1
        (root / "cuda" / name).write_text(source.replace(right, wrong))

    status, report = run(
        "emulated", ["tests/test_rows.py", "-k", "equals_a_loop"], root=root, lane_order="forward"
    )
    # Keys land in the wrong places, so a sum is wrong, or the sanitizer finds it following a key that nothing wrote.
    assert status == 1 and ("not close" in report or " in sum_chunks_kernel" in report), report
    status, report = run("emulated", ["tests/test_rows.py", "-k", "equal_indexing"], root=root)
    assert status != 0 and "heap-buffer-overflow" in report and "row_logits_kernel" in report, report
