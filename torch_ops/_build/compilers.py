"""Finds the C++ compiler and nvcc."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

Version = tuple[int, int]
OLDEST_CUDA: Version = (12, 0)
TORCH_FOLDER = Path(torch.__file__).parent


class BuildError(RuntimeError):
    """The kernels cannot be built or loaded. The message gives the cause and the remedy."""


def cxx_command() -> list[str]:
    program, *arguments = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not (path := shutil.which(program)):
        raise BuildError(
            f"the C++ compiler {program!r} was not found. Install g++ 11 or clang 14 or later "
            "(`apt install g++`, `xcode-select --install`), or set CXX to one."
        )
    return [os.path.abspath(path), *arguments]


class Nvcc(NamedTuple):
    path: Path
    version: Version

    def architectures(self) -> set[int]:
        """The GPUs that it compiles for, such as 80 for sm_80."""
        return set(map(int, re.findall(r"sm_(\d+)\b", _output(self.path, "--list-gpu-code"))))

    def library_folders(self) -> list[Path]:
        """Where the runtime may be. nvcc is asked, since the command on PATH is often a wrapper script."""
        settings = dict(
            re.findall(r"^#\$ (\w+)=(.*)", _output(self.path, "--dryrun", "-c", "none.cu"), re.MULTILINE)
        )
        top = Path(settings.get("TOP", self.path.parent.parent))
        return [top / settings.get("_TARGET_DIR_", "") / "lib", top / "lib64", top / "lib"]


def _output(*command: str | Path) -> str:
    try:
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace", timeout=60
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _pytorch_cuda() -> Version | None:
    if not torch.version.cuda:
        return None
    major, minor, *_ = map(int, torch.version.cuda.split("."))
    return major, minor


def mismatch(version: Version) -> tuple[bool, bool, int]:
    """A sort key for versions of nvcc. The driver is known to run PyTorch's CUDA, and so any older one."""
    wanted = _pytorch_cuda() or (99, 0)
    distance = abs(100 * (version[0] - wanted[0]) + version[1] - wanted[1])
    return version[0] != wanted[0], version > wanted, distance


def nvcc_remedy() -> str:
    major, minor = max(_pytorch_cuda() or (13, 0), OLDEST_CUDA)
    if major >= 13:  # NVIDIA's wheels for CUDA 12 have no nvcc.
        install = f"run `pip install 'cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={major}.{minor}.*'`"
    else:
        install = f"run `conda install -c conda-forge cuda-nvcc={major}.{minor}`"
    unset = " and unset CUDA_HOME" if os.environ.get("CUDA_HOME") else ""
    return f"Set CUDA_HOME to a CUDA {major}.{minor} toolkit, or {install}{unset}."


def _nvcc_folders() -> list[Path]:
    wheels = TORCH_FOLDER.parent.glob("nvidia/cu[0-9]*/bin")
    return [*map(Path, os.get_exec_path()), *wheels, *sorted(Path("/usr/local").glob("cuda*/bin"))]


def find_nvcc() -> Nvcc:
    """CUDA_HOME's if that is set. Otherwise the best match for PyTorch on PATH, in wheels or in /usr/local."""
    home = os.environ.get("CUDA_HOME")
    folders = [Path(home, "bin")] if home else _nvcc_folders()
    found = []
    for path in filter(None, (shutil.which("nvcc", path=folder) for folder in dict.fromkeys(folders))):
        if release := re.search(r"release (\d+)\.(\d+)", _output(path, "--version")):
            found.append(Nvcc(Path(path).absolute(), (int(release[1]), int(release[2]))))
    if usable := [nvcc for nvcc in found if nvcc.version >= OLDEST_CUDA]:
        return min(usable, key=lambda nvcc: mismatch(nvcc.version))
    problem = f"{found[0].path} is older than CUDA 12" if found else "nvcc was not found"
    raise BuildError(f"{problem}{f' (CUDA_HOME is {home})' if home else ''}. {nvcc_remedy()}")
