"""What goes into each native library: sources, flags and the compilers that take them."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has the sources inside the package, and a checkout beside it.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
_TORCH = Path(torch.__file__).parent

_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2")
_SIMD_FLAGS = {"AVX2": _AVX2, "AVX512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")}


class BuildError(RuntimeError):
    """The kernels cannot be built or loaded. The message gives the cause and the remedy."""


class Recipe(NamedTuple):
    """One library: the bindings in `ops/`, which all devices share, and one device's kernels."""

    device: str  # the folder of `root` that holds the kernels
    flags: tuple[str, ...]  # for the C++ compiler
    nvcc_flags: tuple[str, ...] = ()  # without these, `.cu` files go to the C++ compiler
    link_flags: tuple[str, ...] = ()
    root: Path = CSRC
    extra_headers: tuple[Path, ...] = ()  # found by their names alone

    def sources(self) -> dict[str, bytes]:
        """The content of every file that the build reads, by its path in the build's folder."""
        folders = ("common", "ops", *(("vectors", "cpu") if self.device == "cpu" else (self.device,)))
        paths = sorted(path for folder in folders for path in (self.root / folder).glob("[!.]*.*"))
        sources = {f"{path.parent.name}/{path.name}": path.read_bytes() for path in paths}
        return sources | {path.name: path.read_bytes() for path in self.extra_headers}

    def key(self, sources: dict[str, bytes] | None = None) -> str:
        """Names the cache entry. No path or compiler is in it, so a filled cache can be shipped."""
        system = (torch.__version__, torch.version.git_version, sys.platform, platform.machine())
        digest = hashlib.sha256(repr((system, self.flags, self.nvcc_flags, self.link_flags)).encode())
        for name, content in (sources or self.sources()).items():
            digest.update(name.encode() + content)
        return f"{self.device}-{digest.hexdigest()[:20]}"

    def include_flags(self) -> list[str]:
        return ["-I.", "-isystem", str(_TORCH / "include")]

    def libraries(self) -> list[str]:
        flags = [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
        if self.nvcc_flags:
            # The static runtime shares PyTorch's context through the driver, whatever PyTorch's CUDA version.
            toolkit = nvcc_toolkit()
            flags += [f"-L{toolkit / 'lib64'}", f"-L{toolkit / 'lib'}"]
            flags += ["-lcudart_static", "-ldl", "-lrt", "-lpthread"]
        return flags


def host_flags(dispatch_key: str) -> tuple[str, ...]:
    # No fast math: NaN, infinity and the order of sums are part of the contract.
    return (
        "-std=c++20",
        "-O2",
        "-fPIC",
        "-fvisibility=hidden",
        "-fno-math-errno",
        "-ffp-contract=fast",
        "-Wno-psabi",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-DTORCH_OPS_DEVICE={dispatch_key}",
    )


def cpu_recipe() -> Recipe:
    """Uses the vector instructions that PyTorch uses, so `ATEN_CPU_CAPABILITY` lowers both."""
    return Recipe("cpu", host_flags("CPU") + _SIMD_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ()))


def cuda_recipe(architectures: tuple[int, ...] | None = None) -> Recipe:
    """`architectures` such as (80, 90); by default those of the visible GPUs."""
    if architectures is None:
        capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        architectures = tuple(sorted({10 * major + minor for major, minor in capabilities}))
    if not architectures or torch.version.hip:
        raise BuildError("PyTorch sees no NVIDIA GPU. Install a CUDA build of PyTorch and NVIDIA's driver.")
    nvcc_flags = ("-std=c++20", "-O3", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden")
    nvcc_flags_per_gpu = tuple(f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in architectures)
    return Recipe("cuda", (*host_flags("CUDA"), "-DTORCH_OPS_GPU"), nvcc_flags + nvcc_flags_per_gpu)


def cxx_command() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise BuildError(
            f"the C++ compiler {command[0]!r} was not found. Install g++ 11 or clang 14 or later "
            "(`apt install g++`, `xcode-select --install`), or set CXX to one."
        )
    return command


def nvcc_path() -> Path:
    """From CUDA_HOME if that is set; else from PATH, NVIDIA's wheels or the usual place."""
    if home := os.environ.get("CUDA_HOME"):
        folders = [f"{home}/bin"]
    else:
        wheels = map(str, _TORCH.parent.glob("nvidia/cu[0-9]*/bin"))
        folders = [*os.get_exec_path(), *wheels, "/usr/local/cuda/bin"]
    if found := shutil.which("nvcc", path=os.pathsep.join(folders)):
        return Path(found)
    raise BuildError(
        "nvcc was not found. Set CUDA_HOME to a CUDA toolkit (12 or later), or run "
        "`pip install 'cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]'`."
    )


def nvcc_toolkit() -> Path:
    """Asks nvcc where it lives, since the command on PATH is often a wrapper script."""
    command = [str(nvcc_path()), "--dryrun", "-c", "probe.cu"]
    plan = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
    _, found, rest = plan.partition("#$ _HERE_=")
    if not found:
        raise BuildError(
            f"nvcc does not run: {plan.strip()}. Reinstall it, or set CUDA_HOME to another toolkit."
        )
    return Path(rest.splitlines()[0]).parent
