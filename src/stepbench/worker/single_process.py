"""The fingerprint of one process that takes the batches of all ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stepbench.core.errors import UnsupportedError
from stepbench.core.job import RowJob
from stepbench.core.results import Fingerprint
from stepbench.meters.dispatch import talks_to_ranks
from stepbench.worker.assemble import assemble
from stepbench.worker.failures import classify
from stepbench.worker.fingerprint import take_fingerprint
from stepbench.workloads.trees import move

_PLAIN = {"parallel": "none", "compile": "off", "fullgraph": False, "memory_budget": "off"}


class _Alone(TorchDispatchMode):
    """No other rank would answer."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if talks_to_ranks(func):
            raise UnsupportedError("the model or its loss talks to the other ranks itself.")
        return func(*args, **(kwargs or {}))


def add_single_process(own: Fingerprint, job: RowJob, device: torch.device, batches: list[Any]) -> None:
    variant = job.variant | _PLAIN
    try:
        with _Alone(), torch.compiler.set_stance("force_eager"):
            batches = move(batches, device)
            step = assemble(job.model, variant, job.settings, device, in_turn=batches).step
            own.single = take_fingerprint(step, variant, job.settings.seed, batches)
    except Exception as error:
        failure = classify(error)
        own.single_note = "it does not fit one device." if failure.status == "oom" else failure.reason
