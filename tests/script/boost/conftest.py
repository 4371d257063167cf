import pytest
from simulated_flash import flash_on_cpu
from torch._dynamo.backends.debugging import aot_eager

from stepbench.compat import inductor
from stepbench.script.boost import pace


@pytest.fixture(autouse=True)
def _engages_as_early_on_a_gpu(monkeypatch):
    monkeypatch.setattr(pace, "_OBSERVED_ON_GPU", pace.MIN_OBSERVED_STEPS)


@pytest.fixture(autouse=True)
def _quick_compiler(monkeypatch):
    """All of compiling but Inductor's kernels, which take most of the time."""
    monkeypatch.setattr(inductor, "compile_graph", aot_eager)
    with flash_on_cpu():
        yield
