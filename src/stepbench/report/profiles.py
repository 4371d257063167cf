"""The tables and the diagnosis of `profile`."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from stepbench.core.numbers import figure, size
from stepbench.core.profiled import KernelTime, ModuleTime, Profile
from stepbench.core.results import PHASES, Results, Row
from stepbench.report.conclusion import conclusion
from stepbench.report.document import Block, Code, Column, Document, Notes, Paragraph, Table
from stepbench.report.labels import Labels, machine, with_margin
from stepbench.report.notes import notes
from stepbench.report.ranks import rank_table

_SHOWN, _SHOWN_ON_A_PAGE = 8, 20
_NAME_WIDTH = 46
_CLUTTER = re.compile(r"^void |\(anonymous namespace\)::|\b(at|native|cutlass|cudnn|aten)::|(?<=\w)[<(].*")


def profile_document(results: Results) -> Document:
    (row,), labels = results.rows, Labels(results.rows)
    heading = [machine(results), labels.shared([row])]
    remarks = [("", text) for _, text in notes([row], labels)]
    if not (profile := row.profile):
        failed = Notes(remarks, title=labels.group(row))
        return Document([row], labels, heading, [failed], summary="The step could not be profiled.")
    blocks = [
        Notes(list(_overview(row, profile)), title=labels.group(row), leading=True),
        rank_table([row], Column("", lambda row: "")),
        *_tables(profile),
        Notes(remarks, topic="Notes", leading=True),
        *_diagnoses(profile),
    ]
    rules = ", ".join(found.rule for found in profile.diagnoses)
    summary = conclusion([row]) + (f" Diagnosis: {rules}." if rules else "")
    return Document([row], labels, heading, blocks, summary=summary)


def _diagnoses(profile: Profile) -> Iterator[Block]:
    for found in profile.diagnoses:
        title = found.rule[:1].upper() + found.rule[1:]
        yield Paragraph(f"{found.finding} {found.evidence}", title=title, leading=True)
        yield Code(f"  {found.command}", "sh", gap=False)
    if not profile.diagnoses:
        yield Paragraph("No rule applies: see the costliest entries above.", topic="Diagnosis")


def _overview(row: Row, profile: Profile) -> Iterator[tuple[str, str]]:
    assert row.step_ms
    phases = [f"{name} {figure(ms.median)}" for name in PHASES if (ms := getattr(row, f"{name}_ms"))]
    yield "step", with_margin(row.step_ms, "ms") + (f": {', '.join(phases)}" if phases else "")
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


def _tables(profile: Profile) -> Iterator[Table]:
    def share(ms: Callable[[Any], float]) -> Column[Any]:
        if not (total := profile.kernel_ms):
            return Column("share", lambda one: "")
        return Column("share", lambda one: f"{ms(one) / total:.0%}", bar=lambda one: ms(one) / total)

    def costliest(columns: list[Column[Any]], entries: list[Any], what: str) -> Table:
        return Table(columns, [entries[:_SHOWN_ON_A_PAGE]], brief=_SHOWN, topic=f"Costliest {what}s")

    kinds: list[Column[str]] = [
        Column("kind", str, "left"),
        Column("ms", lambda kind: figure(profile.by_kind[kind])),
        share(profile.by_kind.__getitem__),
    ]
    kernels: list[Column[KernelTime]] = [
        Column(profile.unit, _short_name, "left", in_full=lambda one: one.name),
        Column("kind", lambda one: one.kind, "left"),
        Column("calls", lambda one: f"{one.calls:,}"),
        Column("ms", lambda one: figure(one.ms)),
        share(lambda one: one.ms),
    ]
    modules: list[Column[ModuleTime]] = [
        Column("module", lambda one: one.name, "left"),
        Column("forward ms", lambda one: figure(one.forward_ms)),
        Column("backward ms", lambda one: figure(one.backward_ms) if one.backward_ms else ""),
        share(lambda one: one.forward_ms + one.backward_ms),
    ]
    yield Table(kinds, [list(profile.by_kind)], topic="Time by kind of work")
    yield costliest(kernels, profile.kernels, profile.unit)
    yield costliest(modules, profile.modules, "module")


def _short_name(kernel: KernelTime) -> str:
    """Templates tell PyTorch's kernels apart, and their operator says that in fewer letters."""
    name = _CLUTTER.sub("", kernel.name)
    if kernel.operator and kernel.operator != kernel.name:
        name = f"{_CLUTTER.sub('', kernel.operator)}: {name}"
    return name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 3] + "..."
