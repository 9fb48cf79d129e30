"""What a call would ask of a GPU, as far as the emulator and the compiler can tell without one."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from torch_ops._build import build, cuda, recipes

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would announce each start and stop.

# ATen's operators that make the host wait for the device, and those that run nothing on it.
WAITING = {
    "item",
    "is_nonzero",
    "equal",
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_consecutive",
    "coalesce",
}
IDLE = re.compile(
    r"(new_)?empty\w*|resize_|resolve_\w+|detach_|lift_fresh|_unsafe_view|is_\w+|result_type|_has_compatible\w+"
    r"|_nnz|\w+_dim|_\w*sparse_coo\w+|_coalesced_"
)


class Launch(NamedTuple):
    kernel: str
    blocks: int


class Work(NamedTuple):
    launches: list[Launch]  # of this library's kernels, and its memsets
    aten_calls: list[str]  # each of which is one launch or a few
    waits: list[str]


class Compiled(NamedTuple):
    registers: int
    spilled_bytes: int
    load_bytes: int  # of the widest load from global memory


def _short_name(signature: str) -> str:
    """The same for a kernel whether g++ or nvcc compiled it."""
    name = re.sub(r"^void |torch_ops::|\(anonymous namespace\)::|\(torch_ops::\w+\)", "", signature)
    name = name.replace("c10::BFloat16", "__nv_bfloat16").replace("c10::Half", "__half")
    return name.partition("(")[0]


@cache
def _emulated_kernels() -> dict[int, str]:
    """By their address in the library that is loaded."""
    listing = subprocess.check_output(
        ["nm", "-C", "--defined-only", build.build(recipes.cpu_recipe())], text=True
    )
    symbols = (line.split(maxsplit=2) for line in listing.splitlines())
    return {int(address, 16): _short_name(name) for address, _, name in symbols} | {0: "memset"}


def _name(event: Any) -> str:
    return event.name.removeprefix("aten::")


def _outermost_aten(events: list[Any]) -> Iterator[Any]:
    for event in events:
        yield from [event] if event.name.startswith("aten::") else _outermost_aten(event.cpu_children)


def _computes(event: Any) -> bool:
    overloads = getattr(torch.ops.aten, _name(event))
    is_view = any(getattr(overloads, each).is_view for each in overloads.overloads())
    return not (is_view or IDLE.fullmatch(_name(event))) or any(map(_computes, event.cpu_children))


def _waits(event: Any) -> bool:
    """Indexing by a mask waits too."""
    return _name(event) in WAITING or any(_name(child) == "nonzero" for child in event.cpu_children)


def work_of(call: Callable[[], Any]) -> Work:
    """Needs the emulated build. It counts the third call: the first may make state, and the second finds it moved."""
    as_on_a_gpu = mock.patch.multiple(
        torch.Tensor, is_cpu=False, is_cuda=True
    )  # for Python's choice of routes
    call()
    with as_on_a_gpu, tempfile.NamedTemporaryFile("r") as log:
        call()
        with (
            mock.patch.dict("os.environ", TORCH_OPS_LAUNCH_LOG=log.name),
            torch.autograd.profiler.profile() as profile,
        ):
            call()
        lines = [line.split() for line in log]
    calls = list(_outermost_aten([event for event in profile.function_events if event.cpu_parent is None]))
    return Work(
        [Launch(_emulated_kernels()[int(address, 16)], int(blocks)) for address, blocks, _ in lines],
        [_name(event) for event in calls if _computes(event) and not _waits(event)],
        [_name(event) for event in calls if _waits(event)],
    )


def _widest_load(ptx: str) -> int:
    loads = re.findall(r"\bld(?:\.global)?(?:\.nc)?(?:\.v(\d))?\.[bsuf](\d+)\s", ptx)
    return max((int(count or 1) * int(bits) // 8 for count, bits in loads), default=0)


def compiled_kernels(sources: list[Path], architecture: int = 80) -> dict[str, Compiled]:
    recipe: Any = cuda.recipe_for((architecture,))

    def compile_one(source: Path) -> dict[str, Compiled]:
        with tempfile.TemporaryDirectory() as folder:
            command = [
                recipe.nvcc.path,
                *recipe.nvcc_flags,
                f"-I{recipe.root}",
                f"-arch=sm_{architecture}",
                source,
            ]
            command += ["-cubin", "--resource-usage", "--keep"]
            report = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr
            entries = Path(folder, f"{source.stem}.ptx").read_text().split(".entry ")[1:]
        widths = {entry.partition("(")[0]: _widest_load(entry) for entry in entries}
        names = subprocess.check_output(["c++filt"], input="\n".join(widths), text=True).splitlines()
        kernels = {}
        for name, (symbol, width) in zip(names, widths.items()):
            usage = re.search(
                rf"for {symbol}\n.*?(\d+) bytes spill stores.*?Used (\d+) registers", report, re.DOTALL
            )
            assert usage, report
            kernels[_short_name(name)] = Compiled(int(usage[2]), int(usage[1]), width)
        return kernels

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return {
            name: kernel for kernels in pool.map(compile_one, sources) for name, kernel in kernels.items()
        }
