"""What torch.compile has been doing. All of a worker's use of Dynamo's and Inductor's internals is here."""

import re
import sys
from typing import NamedTuple

import torch
import torch._dynamo
from torch._dynamo.utils import counters, guard_failures

_RECOMPILES_PER_FUNCTION = 64  # one block's code may need a version for each kind of layer


class Activity(NamedTuple):
    frames: int
    graphs: int
    graph_breaks: int

    def since(self, earlier: "Activity") -> "Activity":
        return Activity(*(now - then for now, then in zip(self, earlier, strict=True)))


def activity() -> Activity:
    return Activity(
        counters["frames"]["total"], counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
    )


def graph_break_reasons(most: int = 5) -> list[str]:
    return [reason.strip().partition("\n")[0] for reason, _ in counters["graph_break"].most_common(most)]


def cuda_graph_skips() -> int:
    return counters["inductor"]["cudagraph_skips"]


def forbid_eager_fallback() -> None:
    """Past its recompile limit Dynamo runs eagerly, with only a log line. Make that an error."""
    torch._dynamo.config.recompile_limit = _RECOMPILES_PER_FUNCTION
    torch._dynamo.config.suppress_errors = False
    torch._dynamo.config.fail_on_recompile_limit_hit = True


def mark_static(tensor: torch.Tensor) -> None:
    """Promise that the tensor keeps its address, so that a CUDA graph can read it where it is."""
    torch._dynamo.mark_static_address(tensor)


def is_graph_break(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.Unsupported | torch._dynamo.exc.UserError)


def endless_recompiling(error: BaseException) -> str | None:
    """The check that failed last, if the error is that of the recompile limit."""
    if not isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        return None
    failures = max(guard_failures.values(), key=len, default=None) or ["unknown"]
    return re.sub(r"^[\d/_]+: ", "", str(failures[-1])).partition("\n")[0].partition("  #")[0].strip()


def compile_without_helpers() -> None:
    """With filled caches there is nothing for Inductor's helper processes to do but load the CPU."""
    from torch._inductor import config

    config.compile_threads = 1


def stop_helpers() -> None:
    """They may still be starting up when compilation is done. Inductor starts them again on demand."""
    if module := sys.modules.get("torch._inductor.async_compile"):
        module.shutdown_compile_workers()
