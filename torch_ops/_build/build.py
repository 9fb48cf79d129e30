"""Turns a recipe into a loaded library, through a cache that any number of processes may share.

A build holds an OS lock, which dies with its process, works in a private folder, and renames the finished
library into place. Loading a finished library takes no lock and no compiler.
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from .recipes import BuildError
from .recipes import Recipe
from .recipes import cxx_command
from .recipes import nvcc_path

TIMEOUT_SECONDS = 900


def cache_folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or os.path.join(user_cache, "torch_extensions")
    return Path(root).absolute() / "torch_ops"


def load(recipe: Recipe) -> None:
    """Registers the recipe's kernels with PyTorch, building them first if need be."""
    library = build(recipe)
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        raise BuildError(
            f"{library} does not load ({error.__cause__ or error}). Delete it to have it built again, "
            "or set TORCH_EXTENSIONS_DIR to a folder from which programs may run."
        ) from error


def build(recipe: Recipe) -> Path:
    library = cache_folder() / f"{recipe.key()}.so"
    try:
        if not _is_whole(library):
            _build_under_lock(recipe, library)
    except OSError as error:
        raise BuildError(
            f"the build cache cannot be written ({error}). Set TORCH_EXTENSIONS_DIR to a writable folder."
        ) from error
    return library


def _is_whole(library: Path) -> bool:
    """Loading a library that was cut short, as by a failed copy of the cache, would end the process."""
    try:
        return library.with_suffix(".size").read_text() == str(library.stat().st_size)
    except (OSError, UnicodeDecodeError):
        return False


def _build_under_lock(recipe: Recipe, library: Path) -> None:
    import filelock  # Imported here and below so that a warm start does not pay for them.

    library.parent.mkdir(parents=True, exist_ok=True)
    lock_path = library.with_suffix(".lock")
    try:
        lock = filelock.FileLock(lock_path, timeout=TIMEOUT_SECONDS).acquire()
    except filelock.Timeout as error:
        raise BuildError(
            f"another process has held {lock_path} for {TIMEOUT_SECONDS} s. "
            "End it, or set TORCH_EXTENSIONS_DIR."
        ) from error
    with lock:
        if _is_whole(library):
            return
        prefix = f"{library.stem}.build-"
        for abandoned in library.parent.glob(f"{prefix}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=library.parent) as name:
            folder = Path(name)
            _write_plan(recipe, folder)
            print(
                f"torch_ops: building the {recipe.device} kernels, once, in {library.parent}", file=sys.stderr
            )
            _run_ninja(folder)
            with open(folder / "library.so", "rb") as built:
                os.fsync(built.fileno())
                library.with_suffix(".size").write_text(str(os.fstat(built.fileno()).st_size))
            os.replace(folder / "library.so", library)


def _ninja_word(text: str) -> str:
    return text.replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _write_plan(recipe: Recipe, folder: Path) -> None:
    # The bindings are compiled as one file, so PyTorch's headers are parsed once.
    bindings = (f'#include "ops/{path.name}"\n' for path in recipe.files("ops") if path.suffix == ".cpp")
    (folder / "bindings.cpp").write_text("".join(bindings))
    kernels = [path for path in recipe.files(*recipe.kernel_folders()) if path.suffix in (".cpp", ".cu")]

    cxx = cxx_command()
    commands = {
        "cxx": [*cxx, *recipe.flags, *recipe.include_flags(), "-x", "c++", "-c"],
        "link": [*cxx, "-shared", *recipe.link_flags],
    }
    if recipe.nvcc_flags:
        commands["nvcc"] = [str(nvcc_path()), *recipe.nvcc_flags, f"-I{recipe.root}", "-c"]
    lines = []
    for rule, command in commands.items():
        libraries = _ninja_word(shlex.join(recipe.libraries())) if rule == "link" else ""
        lines += [f"rule {rule}", f"  command = {_ninja_word(shlex.join(command))} $in -o $out {libraries}"]
    lines.append("build bindings.o: cxx bindings.cpp")
    for path in kernels:
        rule = "nvcc" if recipe.nvcc_flags else "cxx"
        lines.append(f"build {path.name}.o: {rule} {_ninja_word(str(path))}")
    lines.append(f"build library.so: link bindings.o {' '.join(f'{path.name}.o' for path in kernels)}")
    (folder / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _run_ninja(folder: Path) -> None:
    import ninja

    command = [shutil.which("ninja", path=os.pathsep.join([ninja.BIN_DIR, *os.get_exec_path()])) or "ninja"]
    if jobs := os.environ.get("MAX_JOBS"):
        command += ["-j", jobs]
    log = folder / "log"
    with open(log, "wb") as output:
        try:
            process = subprocess.Popen(
                command, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        except OSError as error:
            raise BuildError(
                f"ninja does not run ({error}). Run `pip install --force-reinstall ninja`."
            ) from error
    try:
        process.wait(TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise BuildError(f"the compiler took over {TIMEOUT_SECONDS} s. Set CXX to another one.") from error
    finally:
        process.send_signal(signal.SIGTERM)  # A running ninja passes this on to its compilers.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
    if process.returncode:
        report = log.read_text(errors="replace").partition("FAILED:")[2][:4000]
        raise BuildError(
            f"the compiler failed on{report}\nSet CXX to g++ 11 or clang 14 or later, "
            "and for a GPU set CUDA_HOME to CUDA 12 or later."
        )
