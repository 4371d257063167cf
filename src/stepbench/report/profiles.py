"""The tables and the diagnosis of `profile`."""

import re
from collections.abc import Iterator

from rich.console import Console

from stepbench.core.numbers import figure, size
from stepbench.core.profiled import KernelTime, ModuleTime, Profile
from stepbench.core.results import PHASES, Row
from stepbench.report.labels import Labels, with_margin
from stepbench.report.notes import notes
from stepbench.report.ranks import print_ranks
from stepbench.report.tables import Column, plain, print_notes, print_table, print_trimmed

_SHOWN = 8
_NAME_WIDTH = 46
_CLUTTER = re.compile(r"^void |\(anonymous namespace\)::|\b(at|native|cutlass|cudnn|aten)::|(?<=\w)[<(].*")


def print_profile(row: Row, labels: Labels, console: Console) -> None:
    console.print(plain(labels.group(row), "bold"))
    if profile := row.profile:
        print_notes(console, list(_summary(row, profile)), gap=False)
        print_ranks([row], Column("", lambda row: ""), console)
        _print_tables(profile, console)
    print_notes(console, [("", text) for _, text in notes([row], labels)])
    if not profile:
        return
    for found in profile.diagnoses:
        console.print()
        console.print(plain(found.rule[0].upper() + found.rule[1:], "bold"))
        print_trimmed(console, plain(f"{found.finding} {found.evidence}"))
        console.print(plain(f"  {found.command}"), soft_wrap=True)  # on one line, to be pasted
    if not profile.diagnoses:
        console.print()
        console.print(plain("No rule applies: see the costliest entries above."))


def _summary(row: Row, profile: Profile) -> Iterator[tuple[str, str]]:
    assert row.step_ms
    phases = [f"{name} {figure(ms.median)}" for name in PHASES if (ms := getattr(row, f"{name}_ms"))]
    yield "step", f"{with_margin(row.step_ms)} ms" + (f": {', '.join(phases)}" if phases else "")
    if len(row.ranks or ()) > 1:
        yield "traced", f"rank {row.observed['traced_rank']}"
    if profile.idle_share is None:
        yield (
            "operators",
            f"{profile.launches:,} calls, {figure(profile.kernel_ms)} ms "
            f"in a step of {figure(profile.profiled_step_ms)} ms under the profiler",
        )
    else:
        yield (
            "kernels",
            f"{figure(profile.kernel_ms)} ms in {row.kernel_launches:,} kernels, from "
            f"{profile.launches:,} launches. The GPU is idle {profile.idle_share:.0%} of the step",
        )
    if row.memory.peak_bytes:
        yield "peak", size(row.memory.peak_bytes)
    title = "host waits" if profile.unit == "kernel" else "value reads"
    for number, wait in enumerate(profile.synchronisations[:_SHOWN]):
        yield title * (not number), f"{wait.calls} at {wait.line}" + (f": {wait.code}" if wait.code else "")
    if not profile.synchronisations:
        yield title, "none" if profile.unit == "kernel" else "none in the forward and backward passes"
    if profile.memory_snapshot:
        yield "snapshot", f"{profile.memory_snapshot}, for pytorch.org/memory_viz"


def _print_tables(profile: Profile, console: Console) -> None:
    def share(ms: float) -> str:
        return f"{ms / profile.kernel_ms:.0%}" if profile.kernel_ms else ""

    kinds: list[Column[str]] = [
        Column("kind", str, "left"),
        Column("ms", lambda kind: figure(profile.by_kind[kind])),
        Column("share", lambda kind: share(profile.by_kind[kind])),
    ]
    kernels: list[Column[KernelTime]] = [
        Column(profile.unit, _short_name, "left"),
        Column("kind", lambda one: one.kind, "left"),
        Column("calls", lambda one: f"{one.calls:,}"),
        Column("ms", lambda one: figure(one.ms)),
        Column("share", lambda one: share(one.ms)),
    ]
    modules: list[Column[ModuleTime]] = [
        Column("module", lambda one: one.name, "left"),
        Column("forward ms", lambda one: figure(one.forward_ms)),
        Column("backward ms", lambda one: figure(one.backward_ms) if one.backward_ms else ""),
        Column("share", lambda one: share(one.forward_ms + one.backward_ms)),
    ]
    console.print()
    print_table(console, kinds, [list(profile.by_kind)])
    console.print()
    print_table(console, kernels, [profile.kernels[:_SHOWN]])
    if profile.modules:
        console.print()
        print_table(console, modules, [profile.modules[:_SHOWN]])


def _short_name(kernel: KernelTime) -> str:
    """Templates tell PyTorch's kernels apart, and their operator says that in fewer letters."""
    name = _CLUTTER.sub("", kernel.name)
    if kernel.operator and kernel.operator != kernel.name:
        name = f"{_CLUTTER.sub('', kernel.operator)}: {name}"
    return name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 3] + "..."
