"""What a rule may look at, and how it names its remedy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepbench.axes.command_line import run_command
from stepbench.axes.phases import has_backward
from stepbench.core.numbers import figure
from stepbench.core.profiled import Profile
from stepbench.core.results import Row, Variant
from stepbench.profiling.work import Traced, Work, total_ms

_PART_OF = {
    "default": ("reduce-overhead", "max-autotune", "step"),
    "cudagraph": ("reduce-overhead", "max-autotune", "step", "fx"),
    "reduce-overhead": ("max-autotune",),
}


@dataclass(frozen=True)
class Case:
    row: Row
    profile: Profile
    traced: Traced
    step_ms: float  # without the profiler
    given: Variant  # the axes that the user named
    settings: Sequence[str] = ()  # the user's flags that `run` needs too
    has_tensor_cores: bool = False  # for TF32 and bf16
    optimizer_impls: Sequence[str] = ()  # those that exist for the row's optimizer
    sizes: dict[str, int] = field(default_factory=dict)  # those that --set can change

    @property
    def on_gpu(self) -> bool:
        return self.profile.unit == "kernel"

    def ms(self, wanted: Callable[[Work], object]) -> float:
        return total_ms(filter(wanted, self.traced.work))

    def of_kinds(self, *kinds: str) -> float:
        return sum(self.profile.by_kind.get(kind, 0.0) for kind in kinds)

    def share(self, ms: float) -> float:
        return ms / self.profile.kernel_ms if self.profile.kernel_ms else 0.0

    def spent(self, ms: float) -> str:
        return f"{figure(ms)} ms, {self.share(ms):.0%} of the {self.profile.unit}s' time"

    def command(self, **changes: Any) -> str:
        return run_command(self.row.model, {**self.given, **changes}, self.settings)

    def beside(self, axis: str, *values: Any) -> str:
        """The command that compares the row with other values of one axis."""
        own = self.row.variant[axis]
        return self.command(**{axis: (own, *values) if own is not None else values})

    def beside_next_compile(self, *modes: str) -> str:
        """With those of the modes that add something to the row's. Else with a larger batch."""
        variant = self.row.variant
        if not has_backward(variant["phases"]):
            modes = tuple("reduce-overhead" if mode in ("cudagraph", "step") else mode for mode in modes)
        further = [mode for mode in modes if variant["compile"] not in (mode, *_PART_OF.get(mode, ()))]
        return self.beside("compile", *further) if further else self.beside_larger_batch()

    def beside_larger_batch(self) -> str:
        """Where the batch is the function's own business, the command that times it again."""
        batch = self.row.variant["batch"]
        return self.beside("batch", 4 * batch) if batch else self.command()
