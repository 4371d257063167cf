"""The axes and settings that each command takes."""

from typing import Literal

from stepbench.axes import AXES
from stepbench.core.settings import SETTINGS

Command = Literal["run", "optim", "estimate", "graph", "profile", "tune"]

_TARGET = ("gpu", "gpu_memory", "max_batch", "min_gpus")
_OF_A_SEARCH = ("objective", "global_batch", "train_steps", "emit")
_NOT_TIMED = ("memory_snapshot", *_TARGET, *_OF_A_SEARCH)
_NOT_IN_A_GRAPH = ("compile", "fullgraph", "optimizer_impl", "parallel", "world_size")
_OF_ONE_PROCESS = [
    "device",
    "out",
    "wandb",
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
    "tune": [name for name in AXES if name not in ("phases", "loss", "parallel", "world_size")],
}
SETTINGS_OF: dict[Command, list[str]] = {
    "run": [name for name in SETTINGS if name not in _NOT_TIMED],
    "optim": [name for name in SETTINGS if name not in ("weights", *_NOT_TIMED)],
    "estimate": [*_TARGET, "out", "wandb", "timeout", "seed", "trust_remote_code", "dry_run"],
    "graph": _OF_ONE_PROCESS,
    "profile": ["trace", "memory_snapshot", *_OF_ONE_PROCESS],
    "tune": [*_OF_A_SEARCH, "gpu", "gpu_memory", "time_limit", "resume", "rounds", *_OF_ONE_PROCESS],
}
