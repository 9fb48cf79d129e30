"""Turns a recipe into a loaded library, through a cache that any number of processes may share.

A build holds an OS lock, which dies with its process, compiles a private copy of the sources, and renames
the finished library into place. Loading a finished library takes no lock and no compiler.
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch

from .compilers import BuildError, cxx_command
from .recipes import Recipe

TIMEOUT_SECONDS = 900
_IMPORTED_AT = time.time()

# Long kernels call this now and then, which lets Python act on Ctrl-C.
_RUNTIME = torch.library.Library("torch_ops_runtime", "DEF")
_RUNTIME.define("enter_python() -> ()")
_RUNTIME.impl("enter_python", lambda: None, "CPU")


def cache_folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or os.path.join(user_cache, "torch_extensions")
    return Path(root).absolute() / "torch_ops"


def load(recipe: Recipe) -> None:
    """Registers the recipe's kernels with PyTorch, building them first if need be."""
    library = build(recipe)
    with loading(library):
        torch.ops.load_library(str(library))


@contextlib.contextmanager
def loading(library: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(
            f"{library} does not load ({error.__cause__ or error}). Delete it to have it built again, "
            "or set TORCH_EXTENSIONS_DIR to a folder from which programs may run."
        ) from error


def build(recipe: Recipe) -> Path:
    sources = recipe.sources()
    library = cache_folder() / f"{recipe.key(sources)}.so"
    try:
        if not _is_whole(library):
            _build_under_lock(recipe, sources, library)
    except OSError as error:
        raise BuildError(
            f"the build cache cannot be written ({error}). Set TORCH_EXTENSIONS_DIR to a writable folder."
        ) from error
    return library


def is_cached(recipe: Recipe) -> bool:
    return _is_whole(cache_folder() / f"{recipe.key()}.so")


def _checksum(library: Path) -> str:
    return f"{zlib.crc32(library.read_bytes()):08x}"


def _is_whole(library: Path) -> bool:
    """Loading a damaged library, as a failed copy of the cache leaves, would end the process."""
    try:
        return library.with_suffix(".crc").read_text() == _checksum(library)
    except (OSError, UnicodeDecodeError):
        return False


def _build_under_lock(recipe: Recipe, sources: dict[str, bytes], library: Path) -> None:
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
            _write_plan(recipe, sources, folder)
            with _sharing_failure(library, (folder / "build.ninja").read_bytes()):
                if recipe.name != "probe":
                    print(
                        f"torch_ops: building the {recipe.name} kernels, once, in {library.parent}",
                        file=sys.stderr,
                    )
                _run_ninja(folder)
            with open(folder / "library.so", "rb") as built:
                os.fsync(built.fileno())
            library.with_suffix(".crc").write_text(_checksum(folder / "library.so"))
            os.replace(folder / "library.so", library)


@contextlib.contextmanager
def _sharing_failure(library: Path, plan: bytes) -> Iterator[None]:
    """A failure stands for the processes that were running by then, so a job's ranks do not repeat it in turn."""
    report = library.with_suffix(f".{zlib.crc32(plan):08x}.failed")
    if report.exists() and report.stat().st_mtime >= _IMPORTED_AT:
        raise BuildError(report.read_text(encoding="utf-8"))
    report.unlink(missing_ok=True)
    try:
        yield
    except BuildError as error:
        report.write_text(str(error), encoding="utf-8")
        raise


def _ninja_word(text: str) -> str:
    return text.replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def write_sources(sources: dict[str, bytes], folder: Path) -> list[str]:
    """Copies the sources into `folder`, and returns the files to compile there.

    With a copy, an edit during the build cannot end up under the old key, and ccache serves every checkout.
    """
    for name, content in sources.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    units = [name for name in sources if name.endswith((".cpp", ".cu"))]
    # The bindings are compiled as one file, so PyTorch's headers are parsed once.
    bindings = [name for name in units if name.startswith("ops/")]
    (folder / "bindings.cpp").write_text("".join(f'#include "{name}"\n' for name in bindings))
    return ["bindings.cpp", *(name for name in units if name not in bindings)]


def _write_plan(recipe: Recipe, sources: dict[str, bytes], folder: Path) -> None:
    units = write_sources(sources, folder)
    cxx = cxx_command()
    commands = {
        "cxx": [*cxx, *recipe.flags, *recipe.include_flags(), "-x", "c++", "-c"],
        "link": [*cxx, "-shared", *recipe.link_flags],
    }
    if recipe.nvcc and recipe.target:
        commands["nvcc"] = [str(recipe.nvcc.path), *recipe.nvcc_flags, *recipe.target.flags(), "-I.", "-c"]
        if os.environ.get("CXX"):  # nvcc takes one program, and CXX may be a whole command.
            (folder / "host-c++").write_text(f'#!/bin/sh\nexec {shlex.join(cxx)} "$@"\n', encoding="utf-8")
            (folder / "host-c++").chmod(0o755)
            commands["nvcc"].append("--compiler-bindir=./host-c++")
    lines = []
    for rule, command in commands.items():
        libraries = _ninja_word(shlex.join(recipe.libraries())) if rule == "link" else ""
        lines += [f"rule {rule}", f"  command = {_ninja_word(shlex.join(command))} $in -o $out {libraries}"]
    for name in units:
        lines.append(f"build {name}.o: {'nvcc' if recipe.target and name.endswith('.cu') else 'cxx'} {name}")
    lines.append(f"build library.so: link {' '.join(f'{name}.o' for name in units)}")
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
            "and for a GPU to a version that nvcc accepts."
        )
