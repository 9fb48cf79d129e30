"""Chooses what to build for which GPUs, and trusts a CUDA library only after a launch has worked."""

import ctypes
import os
import re
from collections.abc import Collection

import torch

from . import build
from .compilers import BuildError, find_nvcc, mismatch, nvcc_remedy
from .recipes import CudaTarget, Recipe, cuda_recipe

_FAMILIES = {
    "volta": "7.0",
    "turing": "7.5",
    "ampere": "8.0 8.6",
    "ada": "8.9",
    "hopper": "9.0",
    "blackwell": "10.0 12.0",
}


def listed_architectures() -> set[int]:
    """From TORCH_CUDA_ARCH_LIST, as in "8.0;9.0+PTX" or "Ampere". PTX is included whether it says so or not."""
    words = re.findall(r"[^\s;,]+", os.environ.get("TORCH_CUDA_ARCH_LIST", "").lower().replace("+ptx", ""))
    architectures = set()
    for word in " ".join(_FAMILIES.get(word, word) for word in words).split():
        if not (number := re.fullmatch(r"(\d+)\.(\d)[af]?", word)):
            raise BuildError(f"TORCH_CUDA_ARCH_LIST has {word!r}. Set it to a list such as '8.0;9.0'.")
        architectures.add(int(number[1] + number[2]))
    return architectures


def visible_architectures() -> set[int]:
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return {10 * major + minor for major, minor in capabilities}


def recipe_for(architectures: Collection[int], *, required: Collection[int] = ()) -> Recipe:
    """A GPU that is newer than nvcc gets the newest code that nvcc makes. One that is too old is left out."""
    nvcc = find_nvcc()
    known = nvcc.architectures()
    too_old = {sm for sm in (*architectures, *required) if not any(each <= sm for each in known)}
    chosen = {max(each for each in known if each <= sm) for sm in {*architectures, *required} - too_old}
    if not chosen or too_old & set(required):
        raise BuildError(f"{nvcc.path} does not compile for sm_{max(too_old)}. {nvcc_remedy()}")
    return cuda_recipe(CudaTarget(nvcc.version, tuple(sorted(chosen))), nvcc)


def build_ahead() -> CudaTarget | None:
    """Fills the cache for TORCH_CUDA_ARCH_LIST, on a machine that need not have those GPUs."""
    recipe = recipe_for(listed_architectures(), required=visible_architectures())
    build.build(recipe.probe())
    build.build(recipe)
    return recipe.target


def load(index: int | None) -> None:
    """Loads the first library that runs on this GPU: a cached one that covers the visible GPUs, or a new one."""
    if torch.version.hip:
        raise BuildError("they are written for NVIDIA's GPUs, and this PyTorch is built for ROCm.")
    if not (gpus := visible_architectures()):
        raise BuildError("PyTorch sees no NVIDIA GPU. Install a CUDA build of PyTorch and NVIDIA's driver.")
    refusal = ""
    for recipe in _cached_recipes(gpus):
        if not (refusal := _refusal(recipe, index)):
            return build.load(recipe)
    try:
        recipe = recipe_for(listed_architectures(), required=gpus)
    except BuildError as error:
        raise BuildError(f"{refusal} {error}".lstrip()) from error
    if refusal := _refusal(recipe, index):
        raise BuildError(f"{refusal} {nvcc_remedy()} A newer driver may also do.")
    return build.load(recipe)


def _cached_recipes(gpus: Collection[int]) -> list[Recipe]:
    """Best first: machine code before PTX, which the driver must compile, and then by nvcc's version."""
    found = filter(None, (CudaTarget.parse(path.stem) for path in build.cache_folder().glob("cuda-*.so")))
    targets = sorted(
        {target for target in found if all(map(target.runs_on, gpus))},
        key=lambda target: (not all(map(target.has_machine_code, gpus)), mismatch(target.version), target),
    )
    recipes = map(cuda_recipe, targets)
    return [recipe for recipe in recipes if build.is_cached(recipe) and build.is_cached(recipe.probe())]


def _refusal(recipe: Recipe, index: int | None) -> str:
    """Why the recipe's kernels would not launch, or nothing if they would."""
    library = build.build(recipe.probe())
    with build.loading(library):
        probe = ctypes.CDLL(str(library)).torch_ops_probe
    probe.restype = ctypes.c_char_p
    with torch.cuda.device(index):
        error = probe(torch.cuda.current_device())
    return f"kernels from {recipe.target} do not launch here: {error.decode()}." if error else ""
