"""The axes and settings that each command takes."""

from typing import Literal

from stepbench.axes import AXES
from stepbench.core.settings import SETTINGS

Command = Literal["run", "optim", "estimate", "graph", "profile"]

_TARGET = ("gpu", "gpu_memory", "max_batch", "min_gpus")
_NOT_IN_A_GRAPH = ("compile", "fullgraph", "optimizer_impl", "parallel", "world_size")
_OF_ONE_PROCESS = [
    "device",
    "out",
    "warmup",
    "steps",
    "timeout",
    "seed",
    "weights",
    "trust_remote_code",
    "dry_run",
]

AXES_OF: dict[Command, list[str]] = {
    "run": list(AXES),
    "optim": ["precision", "optimizer", "optimizer_arg", "optimizer_impl", "train", "set"],
    "estimate": list(AXES),
    "graph": [name for name in AXES if name not in _NOT_IN_A_GRAPH],
    "profile": list(AXES),
}
SETTINGS_OF: dict[Command, list[str]] = {
    "run": [name for name in SETTINGS if name not in ("memory_snapshot", *_TARGET)],
    "optim": [name for name in SETTINGS if name not in ("weights", "memory_snapshot", *_TARGET)],
    "estimate": [*_TARGET, "out", "timeout", "seed", "trust_remote_code", "dry_run"],
    "graph": _OF_ONE_PROCESS,
    "profile": ["trace", "memory_snapshot", *_OF_ONE_PROCESS],
}
