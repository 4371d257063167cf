"""Measure and compare PyTorch training steps. Only the names exported here are public."""

import importlib
from typing import TYPE_CHECKING, Any

from stepbench.core.errors import BudgetError, StepbenchError, UnsupportedError, UsageError
from stepbench.core.version import __version__

if TYPE_CHECKING:
    from stepbench.api import estimate, optim, profile, run, tune
    from stepbench.core.graphed import Graph
    from stepbench.core.results import Results, Row
    from stepbench.core.store import load
    from stepbench.inprocess.built import build
    from stepbench.inprocess.compiled import CompiledStep, compile_step
    from stepbench.inprocess.measure import measure
    from stepbench.inprocess.traced import TracedStep, trace_step

__all__ = [
    "BudgetError",
    "CompiledStep",
    "Graph",
    "Results",
    "Row",
    "StepbenchError",
    "TracedStep",
    "UnsupportedError",
    "UsageError",
    "__version__",
    "build",
    "compile_step",
    "estimate",
    "load",
    "measure",
    "optim",
    "profile",
    "run",
    "trace_step",
    "tune",
]

# Imported on first use: `import stepbench` is quick, and never imports torch.
_HOMES = {
    "CompiledStep": "inprocess.compiled",
    "Graph": "core.graphed",
    "Results": "core.results",
    "Row": "core.results",
    "TracedStep": "inprocess.traced",
    "build": "inprocess.built",
    "compile_step": "inprocess.compiled",
    "estimate": "api",
    "load": "core.store",
    "measure": "inprocess.measure",
    "optim": "api",
    "profile": "api",
    "run": "api",
    "trace_step": "inprocess.traced",
    "tune": "api",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'stepbench' has no attribute {name!r}")
        return getattr(importlib.import_module(f"stepbench.{_HOMES[name]}"), name)
