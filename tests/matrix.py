"""`make matrix`: builds and tests on the oldest and newest of what the docs claim, from one x86-64 Linux machine.

    python -m tests.matrix                            # every part
    python -m tests.matrix arm --pytest="-k gru"      # one part, and some of its tests

Toolchains come from PyPI and conda-forge, and stay in .matrix/ (about 15 GB). `nvcc-oldest` and `arm` need
micromamba, mamba or conda. The other compilers are Debian's: g++-11, clang-14 and g++-aarch64-linux-gnu.
"""

import argparse
import concurrent.futures
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from torch_ops._build import build, recipes

ROOT = Path(__file__).parent.parent
FOLDER = Path(os.environ.get("TORCH_OPS_MATRIX_DIR") or ROOT / ".matrix").absolute()
PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
KERNEL_TESTS = ["-m", "kernels", "-k", "not cpu-aten"]
PARALLEL = ["--numprocesses", "auto", "--maxprocesses", "8"]
NVCC_PARTS = ("nvcc-tools", "nvcc-impl", "nvcc-dev_linux-64", "cccl_linux-64")
RUNTIME_PARTS = ("cudart-dev_linux-64", "cudart-static_linux-64")


class MissingTool(RuntimeError):
    pass


def run(*command, **settings):
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    subprocess.run(list(map(str, command)), cwd=ROOT, env=environment, check=True)


def tool(*names):
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    raise MissingTool(f"{' or '.join(names)} is not installed")


def installed(name, install):
    """FOLDER/name, after `install(folder)` has once run to its end."""
    folder = FOLDER / name
    if not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        install(folder)
        (folder / "complete").touch()
    return folder


def from_pypi(name, *arguments):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    return installed(name, lambda folder: run(*pip, "--target", folder, *arguments))


def from_conda_forge(name, *arguments, platform="linux-64"):
    def install(folder):
        conda = [tool("micromamba", "mamba", "conda"), "create", "--quiet", "--yes", "--prefix", folder]
        run(*conda, "--override-channels", "--channel", "conda-forge", *arguments, CONDA_SUBDIR=platform)

    return installed(name, install)


def oldest_cuda():
    return from_conda_forge(
        "cuda-12.0", "--no-deps", *(f"cuda-{part}=12.0" for part in NVCC_PARTS + RUNTIME_PARTS)
    )


def newest_cuda():
    return next(from_pypi("cuda-newest", "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]").glob("nvidia/cu[0-9]*"))


def check_nvcc(toolkit, tests):
    run(toolkit() / "bin" / "nvcc", "--version")
    settings = dict(CUDA_HOME=toolkit(), TORCH_CUDA_ARCH_LIST="8.0;9.0", CI="true")
    run(sys.executable, *PYTEST, "tests/test_cuda.py", "-k", "nvcc or probe", **settings)


def check_pytorch(version, tests):
    # Ahead of this environment's packages, which supply the rest.
    path = os.pathsep.join([str(from_pypi(f"torch-{version}", f"torch=={version}.*")), str(ROOT)])
    run(sys.executable, "-m", "torch_ops", PYTHONPATH=path)
    run(sys.executable, *PYTEST, *PARALLEL, "--ignore=tests/test_cuda.py", *tests, PYTHONPATH=path)


def check_vector_width(capability, tests):
    run(sys.executable, *PYTEST, *PARALLEL, *KERNEL_TESTS, *tests, ATEN_CPU_CAPABILITY=capability)


def check_compiler(name, tests):
    # A cache of its own, since the key does not name the compiler.
    settings = dict(CXX=tool(name), TORCH_EXTENSIONS_DIR=FOLDER / f"cache-{name}")
    run(sys.executable, *PYTEST, *PARALLEL, *KERNEL_TESTS, *tests, **settings)


def check_arm(tests):
    """An aarch64 Python under qemu, which runs the cross compiler and ninja at full speed."""
    compiler = tool("aarch64-linux-gnu-g++")
    qemu = from_conda_forge("qemu", "qemu-execve-aarch64>=10.2") / "bin" / "qemu-execve-aarch64"
    python = from_conda_forge("python-arm", "python=3.11", platform="linux-aarch64") / "bin" / "python3.11"
    platforms = [
        f"--platform=manylinux{version}_aarch64" for version in ("_2_28", "_2_27", "_2_25", "_2_18", "2014")
    ]
    wheels = ["--python-version=3.11", "--only-binary=:all:", *platforms]
    release = torch.__version__.partition("+")[0]
    packages = from_pypi("packages-arm", *wheels, f"torch=={release}", "numpy", "pytest", "safetensors")
    path = os.pathsep.join(map(str, [packages, from_pypi("ninja", "ninja"), ROOT]))
    emulated = [qemu, "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu", python]
    # A file that needs a package which is not there has no test of the kernels.
    files = [file for file in sorted(ROOT.glob("tests/test_*.py")) if _tests_kernels(file)]
    run(*emulated, *PYTEST, *KERNEL_TESTS, *files, *tests, PYTHONPATH=path, CXX=compiler)


def _tests_kernels(file):
    return any(word in file.read_text(encoding="utf-8") for word in ("mark.kernels", "Contract"))


def check_macos(tests):
    """Compiles for Apple's processors with clang and libc++, against this PyTorch's headers. Nothing runs."""
    zig = from_pypi("zig", "ziglang") / "ziglang" / "zig"
    recipe = recipes.Recipe("cpu", recipes.host_flags("CPU"))
    compiler = [zig, "c++", "-target", "aarch64-macos", *recipe.flags, *recipe.include_flags(), "-g0", "-c"]
    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        units = build.write_sources(recipe.sources(), Path(folder))
        commands = ([*compiler, unit, "-o", f"{unit}.o"] for unit in units)
        list(pool.map(functools.partial(subprocess.run, cwd=folder, check=True), commands))


PARTS = {
    "nvcc-oldest": functools.partial(check_nvcc, oldest_cuda),
    "nvcc-newest": functools.partial(check_nvcc, newest_cuda),
    "torch-oldest": functools.partial(check_pytorch, "2.11"),
    "torch-newest": functools.partial(check_pytorch, "2.14"),
    "gcc-oldest": functools.partial(check_compiler, "g++-11"),
    "clang-oldest": functools.partial(check_compiler, "clang++-14"),
    "avx2": functools.partial(check_vector_width, "avx2"),
    "portable": functools.partial(check_vector_width, "default"),
    "arm": check_arm,
    "macos": check_macos,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--pytest", type=shlex.split, default=[], help="further arguments for pytest")
    parser.add_argument(
        "--oldest-cuda", action="store_true", help="only installs CUDA 12.0, and prints its folder"
    )
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"unknown part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if options.oldest_cuda:
        try:
            return print(oldest_cuda())
        except (MissingTool, subprocess.CalledProcessError) as error:
            return f"CUDA 12.0 cannot be installed: {error}"
    outcomes = {}
    for part in options.parts or PARTS:
        print(f"\n== {part}", flush=True)
        start, outcome = time.monotonic(), "passed"
        try:
            PARTS[part](options.pytest)
        except MissingTool as error:
            outcome = f"FAILED: {error}"
        except subprocess.CalledProcessError:
            outcome = "FAILED"
        outcomes[part] = f"{outcome} ({time.monotonic() - start:.0f} s)"
    print("", *(f"{part:14}{outcome}" for part, outcome in outcomes.items()), sep="\n")
    return int(any("FAILED" in outcome for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
