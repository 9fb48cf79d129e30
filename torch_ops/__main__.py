"""`python -m torch_ops`: builds the kernels ahead of time and reports on this machine."""

import platform
import subprocess
import sys
from collections.abc import Callable

import torch

from . import __version__, backend, use_backend
from ._build import build, recipes


def _compiler(find: Callable[[], list[str]], version_line: int) -> str:
    try:
        command = find()
        output = subprocess.run([*command, "--version"], capture_output=True, text=True, timeout=60).stdout
        return f"{' '.join(command)}: {output.splitlines()[version_line]}"
    except (recipes.BuildError, OSError, subprocess.TimeoutExpired, IndexError):
        return "none that works"


def main() -> int:
    print(f"torch_ops     {__version__}")
    print(f"PyTorch       {torch.__version__}")
    print(f"Python        {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"CPU           {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    print(f"C++ compiler  {_compiler(recipes.cxx_command, 0)}")
    print(f"nvcc          {_compiler(lambda: [str(recipes.nvcc_path())], -2)}")
    print(f"cache         {build.cache_folder()}", flush=True)
    failed = False
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        try:
            with use_backend("native"):
                backend(device)
            print(f"{device + ' back end':14}{backend(device)}", flush=True)
        except RuntimeError as error:
            print(f"{device + ' back end':14}FAILED: {error}", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
