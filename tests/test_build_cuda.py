"""Which nvcc and which library a GPU gets. Scripts stand in for the toolkits, and for the driver's verdict."""

import contextlib
import warnings

import pytest
import torch

import torch_ops
from torch_ops import __main__ as command_line
from torch_ops._build import backends, build, compilers, cuda, recipes

# It logs its commands. The probe fails if the driver is older than this nvcc.
NVCC = """#!/bin/sh
case "$1" in
  --version) echo "Cuda compilation tools, release {major}.{minor}, V{major}.{minor}.1"; exit;;
  --list-gpu-code) echo {codes}; exit;;
  --dryrun) echo '#$ TOP={folder}'; exit;;
esac
echo "$@" >> {folder}/calls
for last; do :; done
echo 'char* getenv(const char*); int atoi(const char*);
  const char* torch_ops_probe(int device) {{ return atoi(getenv("DRIVER")) < {major} ? "old driver" : 0; }}' |
  cc -fPIC -xc -c - -o "$last"
"""
CODES = {11: "sm_70 sm_80", 12: "sm_70 sm_80 sm_86 sm_90 sm_90a", 13: "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"}


class Machine:
    """PyTorch for CUDA 12.8, a driver for CUDA 12, one sm_86 GPU, an empty cache and no nvcc."""

    def __init__(self, folder, patch):
        self.folder, self.patch, self.gpus, self.toolkits, self.loaded = folder, patch, {86}, [], []
        for name in ("cuda", "probe"):
            (folder / name).mkdir()
            (folder / name / "kernel.cu").touch()
        real_recipe = recipes.cuda_recipe
        patch.setattr(cuda, "cuda_recipe", lambda *parts: real_recipe(*parts)._replace(root=folder))
        patch.setattr(cuda, "visible_architectures", lambda: self.gpus)
        patch.setattr(compilers, "_nvcc_folders", lambda: self.toolkits)
        patch.setattr(torch.ops, "load_library", self.loaded.append)
        patch.setattr(torch.cuda, "device", contextlib.nullcontext)
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.version, "cuda", "12.8")
        patch.setenv("TORCH_EXTENSIONS_DIR", str(folder / "cache"))
        patch.setenv("DRIVER", "12")
        for name in ("CUDA_HOME", "TORCH_CUDA_ARCH_LIST", "CXX"):
            patch.delenv(name, raising=False)

    def install(self, major, minor):
        folder = self.folder / f"cuda-{major}.{minor}"
        for name in ("bin", "lib"):
            (folder / name).mkdir(parents=True)
        (folder / "lib" / "libcudart_static.a").write_text("!<arch>\n")
        (folder / "bin" / "nvcc").write_text(
            NVCC.format(major=major, minor=minor, codes=CODES[major], folder=folder)
        )
        (folder / "bin" / "nvcc").chmod(0o755)
        self.toolkits.append(folder / "bin")
        return folder

    def load(self):
        """The end of the name of the library that gets loaded."""
        cuda.load(0)
        return self.loaded[-1].rpartition("-nvcc")[2].removesuffix(".so")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def test_the_nvcc_that_suits_pytorch_is_preferred_unless_cuda_home_decides(machine):
    newest = machine.install(13, 0)
    for version in [(12, 9), (12, 0), (12, 6), (12, 8)]:
        machine.install(*version)
        assert compilers.find_nvcc().version == version
    machine.patch.setenv("CUDA_HOME", str(newest))
    assert compilers.find_nvcc().version == (13, 0)


@pytest.mark.parametrize(
    ("version", "remedy"), [("12.8", "conda .* cuda-nvcc=12.8"), ("13.0", r"pip .*==13\.0")]
)
def test_the_remedy_suits_pytorch(machine, version, remedy):
    machine.patch.setattr(torch.version, "cuda", version)
    with pytest.raises(compilers.BuildError, match=f"not found.*{remedy}"):
        machine.load()
    machine.install(11, 8)
    with pytest.raises(compilers.BuildError, match=f"older than CUDA 12.*{remedy}"):
        machine.load()


def test_an_nvcc_that_is_too_new_for_the_driver_loads_nothing_and_its_remedy_works(machine):
    machine.install(13, 0)
    with pytest.raises(compilers.BuildError, match=r"nvcc 13\.0 .* old driver.*cuda-nvcc=12\.8"):
        machine.load()
    assert not machine.loaded and not list(build.cache_folder().glob("cuda-*"))
    machine.install(12, 8)
    assert machine.load() == "12_8-sm86"


def test_a_cached_library_that_does_not_launch_is_passed_over(machine):
    machine.install(13, 0)
    machine.patch.setenv("DRIVER", "13")
    assert machine.load() == "13_0-sm86"
    machine.patch.setenv("DRIVER", "12")
    machine.toolkits.clear()
    with pytest.raises(compilers.BuildError, match=r"old driver.*nvcc was not found"):
        machine.load()
    machine.install(12, 8)
    assert machine.load() == "12_8-sm86"


def test_an_image_is_prepared_without_a_gpu_and_serves_those_that_it_covers(machine, capsys):
    toolkit = machine.install(12, 8)
    machine.gpus = set()
    machine.patch.setattr(torch.cuda, "is_available", lambda: False)
    machine.patch.setattr(backends, "loaded", {"cpu"})
    machine.patch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0a+PTX")
    assert command_line.main() == 0
    assert "built by nvcc 12.8 for sm_80, sm_90" in capsys.readouterr().out
    assert "code=compute_90" in (toolkit / "calls").read_text()

    machine.toolkits.clear()
    machine.patch.delenv("TORCH_CUDA_ARCH_LIST")
    for machine.gpus in ({80}, {86, 89}, {90}, {120}):
        assert machine.load() == "12_8-sm80_90"
    machine.gpus = {75, 80}
    with pytest.raises(compilers.BuildError, match="nvcc was not found"):
        machine.load()


def test_the_architectures_fit_the_list_the_gpus_and_nvcc(machine):
    machine.install(12, 0)
    machine.patch.setenv("TORCH_CUDA_ARCH_LIST", "6.0 Ampere")
    machine.gpus = {120}
    assert machine.load() == "12_0-sm80_86_90"
    machine.gpus = {60}
    with pytest.raises(compilers.BuildError, match="does not compile for sm_60"):
        machine.load()
    machine.patch.setenv("TORCH_CUDA_ARCH_LIST", "sm80")
    with pytest.raises(compilers.BuildError, match="TORCH_CUDA_ARCH_LIST has 'sm80'"):
        machine.load()


def test_cxx_reaches_nvcc(machine):
    toolkit = machine.install(12, 8)
    machine.patch.setenv("CXX", "env c++")
    machine.load()
    assert "--compiler-bindir" in (toolkit / "calls").read_text()


def test_rocm_is_told_the_truth_once_and_runs_on_aten(machine):
    machine.patch.setattr(torch.version, "hip", "7.0")
    for name, fresh in [("_failures", {}), ("_warned", set()), ("loaded", set())]:
        machine.patch.setattr(backends, name, fresh)
    with torch_ops.use_backend("auto"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [torch_ops.backend("cuda") for _ in range(2)] == ["aten"] * 2
    (warning,) = caught
    assert "ROCm" in str(warning.message) and "Install" not in str(warning.message)
