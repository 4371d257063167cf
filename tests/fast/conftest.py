import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager

from stepbench.fast import cuda, inductor


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """The device of a real GPU, or of a simulated one."""
    if request.param == "cuda":
        return torch.device("cuda", 0)
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is on only where there is no GPU")
    pytest.importorskip("triton")
    from simulated_gpu import SimulatedGpu

    monkeypatch.setattr(cuda, "open_gpu", SimulatedGpu)
    return torch.device("cpu")


@pytest.fixture
def quick_compiler(monkeypatch):
    """All of compiling but Inductor's kernels, which take most of the time."""
    monkeypatch.setattr(inductor, "compile_graph", aot_eager)
