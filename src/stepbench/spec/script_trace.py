"""The file that a script's process leaves for `stepbench profile`."""

from typing import Any

from pydantic import BaseModel

from stepbench.results.profile import Synchronisation
from stepbench.results.row import Compilation

MAX_EXTRA_STEPS = 6  # that the script must run after the measured ones
NOT_TRACED = "the script could not be traced: "  # begins the warning that says why


class ScriptTrace(BaseModel):
    """A few traced steps of a script, and what only its own process can know about them."""

    trace: dict[str, Any]  # in Chrome's format
    typical_steps: list[str]  # the names of the step ranges that are like the measured steps
    on_gpu: bool
    has_tensor_cores: bool
    synchronisations: list[Synchronisation]
    compilation: Compilation | None
    graph_break_reasons: list[str]
