import gc
import os
import shutil
import subprocess

import pytest
from helpers import make_request, make_study
from hypothesis import settings

from stepbench.commands.estimate.study import EstimateStudy
from stepbench.results.consistency import problems
from stepbench.study.launcher import Launcher
from stepbench.study.progress import Listener

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# The file that restarts the shared server comes first, while that has little to import. Then the longest, so
# that both of pytest's workers end together.
FIRST = (
    "tests/commands/run/test_failures.py",
    "tests/worker/distributed/test_rows.py",
    "tests/commands/watch/test_command.py",
    "tests/worker/test_rows.py",
    "tests/fast/test_python.py",
    "tests/fast/test_training.py",
    "tests/cli/test_main.py",
    "tests/simulator/test_accuracy.py",
    "tests/graph/",
    "tests/study/test_check.py",
    "tests/commands/estimate/test_estimates.py",
    "tests/workloads/",
    "tests/worker/distributed/",
    "tests/commands/watch/",
    "tests/commands/optim/test_optim.py",
    "tests/commands/tune/",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [*map(item.nodeid.startswith, FIRST), True].index(True))
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing and not _has_gpu():
        for item in needing:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def _has_gpu():
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not shutil.which("nvidia-smi"):
        return False
    return b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout


if not _has_gpu():  # here, since it must come before Triton is imported
    os.environ["TRITON_INTERPRET"] = "1"
# Scalar code. In each row's empty cache, Inductor would first build a probe for every vector extension.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")


@pytest.fixture(scope="module", autouse=True)
def _imports_out_of_the_collectors_way():
    """Each trace collects garbage, which would spend a third of a second on torch's objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def launcher():
    with Launcher() as shared:
        if not _has_gpu():
            shared.preload(["quick_workers"])
        yield shared


def _fit_to_open(results):
    assert list(problems(results)) == []
    return results


@pytest.fixture(scope="session")
def run(launcher):
    """`stepbench.run` with real workers, but one server for all tests and as few steps as will do."""

    def run_grid(*models, listener=None, command="run", **options):
        options = {"device": "cpu", "rounds": 1, "warmup": 1, "steps": 2, **options}
        study = make_study(models, options, command, Listener() if listener is None else listener)
        return _fit_to_open(study.run(launcher))

    return run_grid


@pytest.fixture(scope="session")
def estimate(launcher):
    """`stepbench.estimate` on the shared server."""

    def estimate_grid(*models, **options):
        return _fit_to_open(
            EstimateStudy(make_request(models, options, "estimate"), Listener()).run(launcher)
        )

    return estimate_grid


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """The device of a real GPU, or of a simulated one."""
    import torch

    from stepbench.runtime import cuda

    if request.param == "cuda":
        return torch.device("cuda", 0)
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is on only where there is no GPU")
    pytest.importorskip("triton")
    from simulated_gpu import SimulatedGpu

    monkeypatch.setattr(cuda, "open_gpu", SimulatedGpu)
    return torch.device("cpu")
