"""The axes and settings that each command takes."""

from typing import Literal

from stepbench.axes import AXES
from stepbench.core.settings import SETTINGS

Command = Literal["run", "optim"]

AXES_OF: dict[Command, list[str]] = {
    "run": list(AXES),
    "optim": ["precision", "optimizer", "optimizer_arg", "optimizer_impl", "train", "set"],
}
SETTINGS_OF: dict[Command, list[str]] = {
    "run": [name for name in SETTINGS if name != "trace"],
    "optim": [name for name in SETTINGS if name != "weights"],
}
