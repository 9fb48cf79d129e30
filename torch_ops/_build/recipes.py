"""What goes into each native library: its sources and flags."""

import hashlib
import platform
import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from .compilers import TORCH_FOLDER, Nvcc, Version

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has the sources inside the package, and a checkout beside it.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
_FOLDERS = {
    "cpu": ("common", "ops", "vectors", "cpu"),
    "cuda": ("common", "ops", "cuda"),
    "probe": ("probe",),
}

_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2")
_SIMD_FLAGS = {"AVX2": _AVX2, "AVX512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")}


class CudaTarget(NamedTuple):
    """What a CUDA library was built by and for. It has machine code for each architecture, and PTX for the last."""

    version: Version  # of nvcc
    architectures: tuple[int, ...]  # ascending, such as (80, 90)

    def __str__(self) -> str:
        return f"nvcc {self.version[0]}.{self.version[1]} for {', '.join(f'sm_{sm}' for sm in self.architectures)}"

    def suffix(self) -> str:
        return f"-nvcc{self.version[0]}_{self.version[1]}-sm{'_'.join(map(str, self.architectures))}"

    @classmethod
    def parse(cls, key: str) -> "CudaTarget | None":
        if not (parts := re.search(r"-nvcc(\d+)_(\d+)-sm(\d+(?:_\d+)*)$", key)):
            return None
        return cls((int(parts[1]), int(parts[2])), tuple(map(int, parts[3].split("_"))))

    def flags(self) -> list[str]:
        codes = [(sm, f"sm_{sm}") for sm in self.architectures]
        codes.append((self.architectures[-1], f"compute_{self.architectures[-1]}"))
        return [f"-gencode=arch=compute_{sm},code={code}" for sm, code in codes]

    def has_machine_code(self, gpu: int) -> bool:
        return any(sm // 10 == gpu // 10 and sm <= gpu for sm in self.architectures)

    def runs_on(self, gpu: int) -> bool:
        return self.has_machine_code(gpu) or self.architectures[-1] <= gpu


class Recipe(NamedTuple):
    """One library: the bindings in `ops/`, which all devices share, and one device's kernels."""

    name: str  # "cpu", "cuda" or "probe", which decides the sources
    flags: tuple[str, ...]  # for the C++ compiler
    link_flags: tuple[str, ...] = ()
    target: CudaTarget | None = None  # without one, `.cu` files go to the C++ compiler
    nvcc_flags: tuple[str, ...] = ()
    nvcc: Nvcc | None = None  # needed to build for a target, and not to load
    root: Path = CSRC
    extra_headers: tuple[Path, ...] = ()  # found by their names alone

    def sources(self) -> dict[str, bytes]:
        """The content of every file that the build reads, by its path in the build's folder."""
        paths = sorted(
            path for folder in _FOLDERS[self.name] for path in (self.root / folder).glob("[!.]*.*")
        )
        sources = {f"{path.parent.name}/{path.name}": path.read_bytes() for path in paths}
        return sources | {path.name: path.read_bytes() for path in self.extra_headers}

    def key(self, sources: dict[str, bytes] | None = None) -> str:
        """Names the cache entry. No path or C++ compiler is in it, so a filled cache can be shipped."""
        system = (torch.__version__, torch.version.git_version, sys.platform, platform.machine())
        digest = hashlib.sha256(repr((system, self.flags, self.nvcc_flags, self.link_flags)).encode())
        for name, content in (sources or self.sources()).items():
            digest.update(name.encode() + content)
        return f"{self.name}-{digest.hexdigest()[:20]}{self.target.suffix() if self.target else ''}"

    def probe(self) -> "Recipe":
        return self._replace(name="probe")

    def include_flags(self) -> list[str]:
        return ["-I.", "-isystem", str(TORCH_FOLDER / "include")]

    def libraries(self) -> list[str]:
        flags = [f"-L{TORCH_FOLDER / 'lib'}", "-lc10", "-ltorch_cpu"]
        if self.nvcc:
            # The static runtime shares PyTorch's context through the driver, whatever PyTorch's CUDA version.
            flags += [f"-L{folder}" for folder in self.nvcc.library_folders()]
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


def cuda_recipe(target: CudaTarget, nvcc: Nvcc | None = None) -> Recipe:
    nvcc_flags = ("-std=c++20", "-O3", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden")
    flags = (*host_flags("CUDA"), "-DTORCH_OPS_GPU")
    return Recipe("cuda", flags, target=target, nvcc_flags=nvcc_flags, nvcc=nvcc)
