"""The report of `profile`."""

import re
import shlex
from collections.abc import Callable, Iterator
from typing import Any

from stepbench.base import script_command
from stepbench.base.numbers import format_number, size
from stepbench.base.redaction import masked
from stepbench.report.conclusion import conclusion
from stepbench.report.document import Block, Code, Column, Document, Notes, Paragraph, Table
from stepbench.report.labels import Labels, machine, with_margin
from stepbench.report.notes import notes
from stepbench.report.ranks import rank_table
from stepbench.results.profile import KernelTime, ModuleTime, Profile
from stepbench.results.results import Results
from stepbench.results.row import PHASES, Row

_SHOWN, _SHOWN_ON_A_PAGE = 8, 20
_NAME_WIDTH = 46
# The shares from which `boost` is recommended: of the kernels' time, and of the batches' positions.
_MUCH_UNFUSED, _MUCH_PADDING = 0.3, 0.2
# Kinds and rules that the results format spells differently from the report.
_DISPLAY_NAMES = {
    "matrix product": "matmul",
    "fp32 products": "fp32 matmuls",
    "normalisation": "normalization",
    "synchronisation": "synchronization",
}
_CLUTTER = re.compile(r"^void |\(anonymous namespace\)::|\b(at|native|cutlass|cudnn|aten)::|(?<=\w)[<(].*")


def profile_document(results: Results) -> Document:
    """Build the report: an overview, the time by kind, kernel and module, and the diagnosis."""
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
        *_boost_advice(row, profile),
    ]
    rules = ", ".join(_display_name(found.rule) for found in profile.diagnoses)
    summary = conclusion([row]) + (f" Diagnosis: {rules}." if rules else "")
    return Document([row], labels, heading, blocks, summary=summary)


def _display_name(stored: str) -> str:
    return _DISPLAY_NAMES.get(stored, stored)


def _diagnoses(profile: Profile) -> Iterator[Block]:
    for found in profile.diagnoses:
        title = _display_name(found.rule).capitalize()
        yield Paragraph(f"{found.finding} {found.evidence}", title=title, leading=True)
        yield Code(f"  {found.command}", "sh", gap=False)
    if not profile.diagnoses:
        yield Paragraph("No rule applies: see the costliest entries above.", topic="Diagnosis")


def _boost_advice(row: Row, profile: Profile) -> Iterator[Block]:
    """Recommend `boost` if it has a technique for what slows this training step."""
    variant, rules = row.variant, {found.rule for found in profile.diagnoses}
    is_bound_elsewhere = rules & {"input-bound", "host-bound", "communication-bound"}
    if variant["phases"] != "all" or variant["compile"] == "step" or is_bound_elsewhere:
        return
    on_gpu, remedies = profile.unit == "kernel", []
    if on_gpu and "launch-bound" in rules:
        remedies.append("replays the kernels as CUDA graphs")
    unfused_ms = sum(profile.by_kind.get(kind, 0) for kind in ("elementwise", "normalisation"))
    is_unfused = (
        variant["compile"] in ("off", "cudagraph") and unfused_ms >= _MUCH_UNFUSED * profile.kernel_ms
    )
    if on_gpu and "bandwidth-bound" in rules and is_unfused:
        remedies.append("fuses the elementwise work")
    if (row.observed.get("padding") or 0) >= _MUCH_PADDING:
        remedies.append("skips the padding where that is exact")
    if remedies and row.watch:
        script, arguments = script_command.split(row.model)
        words = masked(script_command.filled(arguments, variant["set"]))
        yield Paragraph(
            f"Run the script unchanged under boost, which {' and '.join(remedies)}.", title="Boost"
        )
        yield Code(f"  {shlex.join(['stepbench', 'boost', script, *words])}", "sh", gap=False)
    elif remedies:
        text = f"If a script trains this model, run it unchanged under boost, which {' and '.join(remedies)}."
        yield Paragraph(text, title="For your own script")
        launcher = "torchrun OPTIONS -m " if len(row.ranks or ()) > 1 else ""
        yield Code(f"  {launcher}stepbench boost SCRIPT.py ARG...", "sh", gap=False)


def _overview(row: Row, profile: Profile) -> Iterator[tuple[str, str]]:
    """Yield the labeled lines at the top: the step time, launches, peak memory and host syncs."""
    assert row.step_ms
    names = ("data", *PHASES, "other")
    phases = [f"{name} {format_number(ms.median)}" for name in names if (ms := getattr(row, f"{name}_ms"))]
    yield "step", with_margin(row.step_ms, "ms") + (f": {', '.join(phases)}" if phases else "")
    if (padding := row.observed.get("padding")) is not None:
        yield "batches", f"{padding:.0%} padding. The tables are for the one that is nearest to the mean"
    if len(row.ranks or ()) > 1:
        yield "traced", f"rank {row.observed['traced_rank']}"
    total = f"{format_number(profile.kernel_ms)} ms"
    if profile.idle_share is None:
        step = f"a step of {format_number(profile.profiled_step_ms)} ms under the profiler"
        yield "operators", f"{profile.launches:,} calls, {total} in {step}"
    else:
        kernels = f"{row.kernel_launches:,} kernels, from {profile.launches:,} launches"
        yield "kernels", f"{total} in {kernels}. The GPU is idle {profile.idle_share:.0%} of the step"
    if row.watch and row.watch.copied_bytes:
        yield (
            "copy",
            f"{format_number(row.watch.copy_ms or 0)} ms for {size(row.watch.copied_bytes)} to the GPU",
        )
    if row.memory.peak_bytes:
        yield "peak", size(row.memory.peak_bytes)
    for number, wait in enumerate(profile.synchronisations[:_SHOWN]):
        code = f": {wait.code}" if wait.code else ""
        yield "" if number else "host syncs", f"{wait.calls} at {wait.line}{code}"
    if not profile.synchronisations:
        yield (
            "host syncs",
            "none" if profile.unit == "kernel" or row.watch else "none in the forward and backward passes",
        )
    if profile.memory_snapshot:
        yield "snapshot", f"{profile.memory_snapshot}, for pytorch.org/memory_viz"


def _tables(profile: Profile) -> Iterator[Table]:
    def share(ms: Callable[[Any], float]) -> Column[Any]:
        if not (total := profile.kernel_ms):
            return Column("share", lambda entry: "")
        return Column("share", lambda entry: f"{ms(entry) / total:.0%}", bar=lambda entry: ms(entry) / total)

    def costliest(columns: list[Column[Any]], entries: list[Any], what: str) -> Table:
        return Table(columns, [entries[:_SHOWN_ON_A_PAGE]], brief=_SHOWN, topic=f"Costliest {what}s")

    kinds: list[Column[str]] = [
        Column("kind", _display_name, "left"),
        Column("ms", lambda kind: format_number(profile.by_kind[kind])),
        share(profile.by_kind.__getitem__),
    ]
    kernels: list[Column[KernelTime]] = [
        Column(profile.unit, _short_name, "left", in_full=lambda kernel: kernel.name),
        Column("kind", lambda kernel: _display_name(kernel.kind), "left"),
        Column("calls", lambda kernel: f"{kernel.calls:,}"),
        Column("ms", lambda kernel: format_number(kernel.ms)),
        share(lambda kernel: kernel.ms),
    ]
    modules: list[Column[ModuleTime]] = [
        Column("module", lambda module: module.name, "left"),
        Column("forward ms", lambda module: format_number(module.forward_ms)),
        Column("backward ms", lambda module: format_number(module.backward_ms) if module.backward_ms else ""),
        share(lambda module: module.forward_ms + module.backward_ms),
    ]
    yield Table(kinds, [list(profile.by_kind)], topic="Time by kind of work")
    yield costliest(kernels, profile.kernels, profile.unit)
    yield costliest(modules, profile.modules, "module")


def _short_name(kernel: KernelTime) -> str:
    """Return a kernel's name without namespaces and template arguments, after its operator's name.

    Many of PyTorch's kernels differ only in their template arguments, and the operator says the same briefly.
    """
    name = _CLUTTER.sub("", kernel.name)
    if kernel.operator and kernel.operator != kernel.name:
        name = f"{_CLUTTER.sub('', kernel.operator)}: {name}"
    return name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 3] + "..."
