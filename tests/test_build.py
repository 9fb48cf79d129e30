"""The loader, in real processes. Most tests build one tiny source file, so that each takes about a second."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import torch_ops
from torch_ops._build import backends, build, compilers, recipes
from torch_ops._core import registration

ROOT = Path(__file__).parent.parent

TRAIN = """
import torch, torch_ops
head = torch_ops.HierarchicalSigmoid(1, 4)
for _ in range(2):
    loss = head(torch.zeros(1, 1), torch.tensor([3]))
    loss.backward()
print(torch_ops.backend(), round(loss.item(), 4), head.bias.grad.tolist())
"""
RESULT = "1.3863 [-1.0, 0.0, -1.0]"

LOAD_TINY = """
import os, pathlib, torch, torch_ops
from torch_ops._build import recipes
torch.__version__ = os.environ.get("PRETEND_VERSION", torch.__version__)
tiny = recipes.cpu_recipe()._replace(root=pathlib.Path(os.environ["SOURCES"]))
recipes.cpu_recipe = lambda: tiny
print(torch_ops.backend())
"""


@pytest.fixture
def start(tmp_path):
    """Starts Python with an empty cache, whose path is awkward, and with nothing of ninja's on PATH."""
    sources = tmp_path / "my $ources: ü"
    (sources / "cpu").mkdir(parents=True)
    (sources / "cpu" / "tiny.cpp").write_text("int tiny() { return 1; }\n")
    (tools := tmp_path / "bin").mkdir()
    for name in ("as", "ld", "sh", "sleep", "touch"):
        (tools / name).symlink_to(shutil.which(name))
    # The system's first, since a wrapper such as ccache would look for the real one on that PATH.
    compiler = shutil.which("c++", path=os.defpath) or shutil.which("c++")

    def start(script, **settings):
        environment = {key: value for key, value in os.environ.items() if key != "TORCH_OPS_BACKEND"}
        environment |= dict(
            TORCH_EXTENSIONS_DIR=str(tmp_path / "a cache"), SOURCES=str(sources), PATH=str(tools)
        )
        environment |= {"CXX": os.path.realpath(compiler)} | settings
        command = [sys.executable, *(script if isinstance(script, list) else ["-c", script])]
        pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        return subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **pipes)

    start.cache, start.sources = tmp_path / "a cache" / "torch_ops", sources
    return start


@pytest.fixture
def tiny(start, monkeypatch):
    """The recipe of that one file, to be built in this process."""
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(start.cache.parent))
    return recipes.cpu_recipe()._replace(root=start.sources)


def finish(process, status=0):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == status, errors
    return output.strip(), errors


def test_importing_compiles_nothing_and_stays_light(start):
    heavy = "{'torch._dynamo', 'torch.distributed.tensor', 'torch.utils.cpp_extension', 'sympy', 'ninja'}"
    assert finish(start(f"import sys, torch_ops; print(*{heavy} & set(sys.modules))")) == ("", "")
    assert not start.cache.exists()


def test_many_first_calls_make_one_build(start):
    results = [finish(process) for process in [start(LOAD_TINY) for _ in range(4)]]
    assert [output for output, _ in results] == ["cpu"] * 4
    assert (
        "".join(errors for _, errors in results)
        == f"torch_ops: building the cpu kernels, once, in {start.cache}\n"
    )


def test_a_killed_build_does_not_block_the_next(start, tmp_path):
    stuck = start(LOAD_TINY, CXX=f"sh -c 'touch {tmp_path}/started; sleep 20'")
    while not (tmp_path / "started").exists():
        assert stuck.poll() is None
        time.sleep(0.05)
    os.killpg(stuck.pid, signal.SIGKILL)
    finish(stuck, -signal.SIGKILL)
    assert list(start.cache.glob("*.build-*"))
    assert finish(start(LOAD_TINY))[0] == "cpu"
    assert not list(start.cache.glob("*.build-*"))


def test_two_pytorch_versions_share_a_cache_and_need_no_compiler_after(start):
    built = [bool(finish(start(LOAD_TINY, PRETEND_VERSION=version))[1]) for version in ("2.11.0", "2.14.0")]
    again = [
        finish(start(LOAD_TINY, PRETEND_VERSION=version, CXX="none")) for version in ("2.11.0", "2.14.0")
    ]
    assert built == [True, True] and again == [("cpu", "")] * 2
    assert len(list(start.cache.glob("*.so"))) == 2


DAMAGE = {
    "cut short": lambda content: content[:5000],
    "tail zeroed": lambda content: content[:5000].ljust(len(content), b"\0"),
    "one bit": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
}


def test_a_damaged_library_is_built_again(tiny):
    library = build.build(tiny)
    whole = library.read_bytes()
    for kind, damage in DAMAGE.items():
        library.write_bytes(damage(whole))
        assert build.build(tiny).read_bytes() == whole, kind


def test_an_edit_during_the_build_does_not_reach_the_library(tiny, monkeypatch):
    run_ninja = build._run_ninja

    def edit_then_run(folder):
        (tiny.root / "cpu" / "tiny.cpp").write_text("#error half saved")
        run_ninja(folder)

    key = tiny.key()
    monkeypatch.setattr(build, "_run_ninja", edit_then_run)
    assert build.build(tiny).stem == key


def test_the_key_follows_sources_flags_gpu_and_nvcc(start):
    targets = [recipes.CudaTarget((major, 0), (sm,)) for major, sm in [(12, 80), (12, 90), (13, 90)]]
    recipe = recipes.cpu_recipe()._replace(root=start.sources)
    keys = [
        recipe.key(),
        recipe._replace(flags=()).key(),
        *(recipes.cuda_recipe(target).key() for target in targets),
    ]
    (start.sources / "cpu" / "tiny.cpp").write_text("")
    assert len({*keys, recipe.key()}) == 6


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        (dict(CXX="no-such-compiler"), "set CXX"),
        (dict(TORCH_EXTENSIONS_DIR=f"{__file__}/cache"), "Set TORCH_EXTENSIONS_DIR"),
    ],
)
def test_a_failed_build_warns_once_and_runs_on_aten(start, settings, remedy):
    output, errors = finish(start(["-W", "always::RuntimeWarning", "-c", TRAIN], **settings))
    assert output == f"aten {RESULT}"
    assert errors.count("RuntimeWarning:") == 1 and remedy in errors


def test_a_failed_build_is_an_error_when_native_is_asked_for(start):
    assert "BuildError" in finish(start(TRAIN, CXX="none", TORCH_OPS_BACKEND="native"), 1)[1]
    assert "FAILED" in finish(start(["-m", "torch_ops"], CXX="none"), 1)[0]


def test_ranks_share_a_failed_build_and_a_later_job_tries_again(start, tmp_path):
    attempts, started = tmp_path / "attempts", tmp_path / "started"
    compiler = f"sh -c 'echo >> {attempts}; echo too old; exit 1'"
    wait = f"import os, time, torch_ops; print(flush=True)\nwhile not os.path.exists('{started}'): time.sleep(0.05)"
    ranks = [start(wait + LOAD_TINY, CXX=compiler, MAX_JOBS="1") for _ in range(2)]
    for rank in ranks:
        rank.stdout.readline()
    started.touch()
    assert all("too old" in errors and "Set CXX" in errors for _, errors in map(finish, ranks))
    assert attempts.read_text() == "\n"
    finish(start(LOAD_TINY, CXX=compiler, MAX_JOBS="1"))
    assert attempts.read_text() == "\n\n"


def test_aten_by_choice_is_silent_and_builds_nothing(start):
    assert finish(start(TRAIN, TORCH_OPS_BACKEND="aten")) == (f"aten {RESULT}", "")
    assert not start.cache.exists()


def test_a_compiler_that_hangs_is_given_up(tiny, monkeypatch):
    monkeypatch.setenv("CXX", "sh -c 'sleep 60'")
    monkeypatch.setattr(build, "TIMEOUT_SECONDS", 0.3)
    with pytest.raises(compilers.BuildError, match="took over"):
        build.build(tiny)


def test_use_backend_nests_and_checks_its_name():
    before = backends.mode
    with torch_ops.use_backend("aten"):
        with torch_ops.use_backend("native"):
            assert torch_ops.backend(torch.device("cpu")) == "cpu"
        assert torch_ops.backend() == "aten"
        with pytest.raises(ValueError, match="'fast'"), torch_ops.use_backend("fast"):
            pass
    assert backends.mode == before


def test_use_backend_is_restored_when_threads_overlap():
    before, entered, may_leave = backends.mode, threading.Event(), threading.Event()

    def outlast():
        with torch_ops.use_backend("aten"):
            entered.set()
            may_leave.wait(60)

    with torch_ops.use_backend("aten"):
        (thread := threading.Thread(target=outlast)).start()
        entered.wait(60)
    while_one_is_open = backends.mode
    may_leave.set()
    thread.join()
    assert (while_one_is_open, backends.mode) == ("aten", before)


def test_an_exported_program_loads_the_kernels_by_itself(tmp_path):
    head, example = torch_ops.HierarchicalSigmoid(3, 9), (torch.ones(2, 3), torch.arange(2))
    with torch_ops.use_backend("native"):
        torch.export.save(torch.export.export(head, example).run_decompositions(), tmp_path / "head.pt2")
    call = f"torch.export.load(r'{tmp_path}/head.pt2').module()(torch.ones(2, 3), torch.arange(2))"
    command = [sys.executable, "-c", f"import torch, torch_ops; print({call}.item())"]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"TORCH_OPS_BACKEND": "native"})
    assert float(output) == pytest.approx(head(*example).item())


def test_a_wheel_made_from_the_sdist_trains_outside_the_checkout(tmp_path):
    pytest.importorskip("build")
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(
        ROOT, project, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "dist", "tests")
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation"], cwd=project, check=True, capture_output=True
    )
    (wheel,) = project.glob("dist/*-none-any.whl")
    shutil.unpack_archive(wheel, site, "zip")
    keys = '[recipes.Recipe(name, ()).key() for name in ("cuda", "probe")]'
    script = f"{TRAIN}\nfrom torch_ops._build import recipes\nprint(recipes.CSRC, {keys})"
    path = os.pathsep.join([str(site), str(Path(torch.__file__).parent.parent)])  # `make matrix` has its own.
    environment = os.environ | {"PYTHONPATH": path, "TORCH_OPS_BACKEND": "native"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert output == f"cpu {RESULT}\n{site / 'torch_ops' / 'csrc'} {eval(keys)}\n"


def test_compiled_graphs_name_the_back_end_and_the_revision():
    targets = []

    def record(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes if "torch_ops" in str(node.target))
        return graph

    head = torch.compile(torch_ops.HierarchicalSigmoid(3, 9), backend=record)
    for name in ("native", "aten"):
        with torch_ops.use_backend(name):
            head(torch.ones(2, 3), torch.arange(2))
    assert targets == [
        f"torch_ops.hsigmoid_loss.{name}_{registration._REVISION}" for name in ("auto", "aten")
    ]
