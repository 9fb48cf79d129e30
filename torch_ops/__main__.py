"""`python -m torch_ops`: builds the kernels ahead of time and reports on this machine."""

import os
import platform
import subprocess
import sys

import torch

from . import __version__, backend, use_backend
from ._build import build, compilers, cuda


def _cxx() -> str:
    try:
        command = compilers.cxx_command()
        output = subprocess.run([*command, "--version"], capture_output=True, text=True, timeout=60).stdout
        return f"{' '.join(command)}: {output.splitlines()[0]}"
    except (compilers.BuildError, OSError, subprocess.TimeoutExpired, IndexError):
        return "none that works"


def _nvcc() -> str:
    try:
        path, (major, minor) = compilers.find_nvcc()
        return f"{path}: {major}.{minor}"
    except compilers.BuildError:
        return "none that works"


def _native(device: str) -> str:
    with use_backend("native"):
        return backend(device)


def _cuda() -> str:
    if torch.version.hip:
        return "aten, since the kernels are not written for ROCm"
    # The list is built even where a cached library would serve this machine, since it is meant for others.
    target = cuda.build_ahead() if cuda.listed_architectures() else None
    return _native("cuda") if torch.cuda.is_available() else f"built by {target}; no GPU is here to try it"


def main() -> int:
    print(f"torch_ops     {__version__}")
    print(f"PyTorch       {torch.__version__}")
    print(f"Python        {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"CPU           {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    print(f"C++ compiler  {_cxx()}")
    print(f"nvcc          {_nvcc()}")
    print(f"cache         {build.cache_folder()}", flush=True)
    failed = False
    builds_ahead = torch.version.cuda and os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    for device in ["cpu", "cuda"] if torch.cuda.is_available() or builds_ahead else ["cpu"]:
        try:
            print(f"{device + ' back end':14}{_cuda() if device == 'cuda' else _native(device)}", flush=True)
        except RuntimeError as error:
            print(f"{device + ' back end':14}FAILED: {error}", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
