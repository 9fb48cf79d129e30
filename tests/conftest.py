import os

import pytest
import torch

import torch_ops
from tests import instrumented

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() and not instrumented.KIND else ["cpu"]
BACKENDS = ["native"] if instrumented.KIND else ["native", "aten"]


def pytest_configure(config):
    instrumented.install()
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Two threads keep the threaded paths under test, and sleeping ones leave the cores to other workers.
        torch.set_num_threads(2)
    else:
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_collection_modifyitems(items):
    """The builds take minutes, so they start first and the other workers take over the rest."""
    items.sort(key=lambda item: item.path.name != "test_cuda.py")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[f"{device}-{backend}" for device in DEVICES for backend in BACKENDS])
def device(request):
    """Runs a test on each device, with the kernels forced and again on ATen."""
    name, backend = request.param.split("-")
    with torch_ops.use_backend(backend), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield name


@pytest.fixture(params=BACKENDS)
def cpu(request):
    """The same for the CPU alone. Checks on data belong here, since on a GPU they end the process."""
    with torch_ops.use_backend(request.param):
        yield "cpu"
