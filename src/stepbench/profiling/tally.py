"""Adding the work up by phase, kind, kernel and module."""

import collections
from collections.abc import Callable, Hashable
from typing import TypeVar

from stepbench.core.profiled import KernelTime, Kind, ModuleTime, Profile, Synchronisation
from stepbench.meters.owners import OUTSIDE, family
from stepbench.profiling.kinds import kind_of
from stepbench.profiling.work import Traced, Work, total_ms

Key = TypeVar("Key", bound=Hashable)

_UNKNOWN_LINE = "(unknown line)"


def tally(step: Traced, on_gpu: bool, step_ms: float, waits: list[Synchronisation]) -> Profile:
    kinds = {one: kind_of(one) for one in step.work}
    busy_ms = _busy_us(step.work) / 1000 if on_gpu else total_ms(step.work)
    if (unplaced := step.waits - sum(one.calls for one in waits)) > 0:
        waits = [*waits, Synchronisation(line=_UNKNOWN_LINE, calls=unplaced)]
    by_kernel = _ranked(step.work, lambda one: (one.name, kinds[one]))
    return Profile(
        unit="kernel" if on_gpu else "operator",
        kernel_ms=total_ms(step.work),
        busy_ms=busy_ms,
        profiled_step_ms=step.us / 1000,
        idle_share=max(0.0, 1 - busy_ms / step_ms) if on_gpu else None,
        launches=step.launches,
        by_phase={k: total_ms(w) for k, w in _ranked(step.work, lambda one: one.phase or "other").items()},
        by_kind={kind: total_ms(work) for kind, work in _ranked(step.work, kinds.__getitem__).items()},
        kernels=[_kernel(*key, work) for key, work in by_kernel.items()],
        modules=_modules(step),
        synchronisations=waits,
        diagnoses=[],
    )


def _ranked(work: list[Work], key: Callable[[Work], Key]) -> dict[Key, list[Work]]:
    groups = collections.defaultdict(list)
    for one in work:
        groups[key(one)].append(one)
    return dict(sorted(groups.items(), key=lambda entry: -sum(one.us for one in entry[1])))


def _busy_us(work: list[Work]) -> float:
    busy = until = 0.0
    for one in sorted(work, key=lambda one: one.start_us):
        end = one.start_us + one.us
        busy, until = busy + max(0.0, end - max(until, one.start_us)), max(until, end)
    return busy


def _kernel(name: str, kind: Kind, work: list[Work]) -> KernelTime:
    operator = next(iter(_ranked(work, lambda one: found.name if (found := one.operator) else None)))
    return KernelTime(name=name, kind=kind, operator=operator, calls=len(work), ms=total_ms(work))


def module_of(work: Work) -> str:
    name, _, cls = (work.source.module or "").removesuffix(")").rpartition(" (")
    return family(name, cls) if name else OUTSIDE


def _modules(step: Traced) -> list[ModuleTime]:
    passes = [one for one in step.work if one.phase in ("forward", "backward")]
    if not any(one.source.module for one in passes):
        return []
    return [
        ModuleTime(
            name=name,
            forward_ms=total_ms(one for one in work if one.phase == "forward"),
            backward_ms=total_ms(one for one in work if one.phase == "backward"),
        )
        for name, work in _ranked(passes, module_of).items()
    ]
