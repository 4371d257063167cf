"""`watch --live`: the figures of the latest steps, on the terminal's last two lines."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterator

from stepbench.base.numbers import format_number, size
from stepbench.commands.watch.remedies import NAMES, speedup
from stepbench.commands.watch.sentences import percent
from stepbench.report.labels import count
from stepbench.results.row import Row
from stepbench.spec.watch_protocol import StepReport
from stepbench.study.script.row import ScriptRow

_RECENT_STEPS, _REFRESH_S, _HEIGHT = 100, 0.5, 2
# Save and restore the cursor, so that the script's own output goes on where it was.
_SAVE, _RESTORE = "\x1b7", "\x1b8"
_DOWN, _UP = "\x1bD", "\x1bM"  # down scrolls, if the cursor is on the last line


class LiveLines:
    """Keeps the last lines of a terminal out of its scrolling, and shows the figures there."""

    def __init__(self, descriptor: int, report: ScriptRow) -> None:
        self._descriptor, self._report = descriptor, report
        self._recent = deque[StepReport](maxlen=_RECENT_STEPS)
        self._steps, self._due, self._lines = 0, 0.0, 0

    def add(self, step: StepReport) -> None:
        self._steps += 1
        if step.kind == "measured":
            self._recent.append(step)

    def refresh(self) -> None:
        if not self._steps or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _REFRESH_S
        with contextlib.suppress(OSError):  # the terminal may be gone
            columns, lines = os.get_terminal_size(self._descriptor)
            if lines < 2 * _HEIGHT:
                return
            reserve = f"{_DOWN * _HEIGHT}{_UP * _HEIGHT}{_SAVE}\x1b[1;{lines - _HEIGHT}r{_RESTORE}"
            text = "".join(
                f"\x1b[{number};1H\x1b[2K\x1b[7m{line[: columns - 1]}\x1b[0m"
                for number, line in enumerate(self._text(), lines - _HEIGHT + 1)
            )
            self._write(f"{reserve if lines != self._lines else ''}{_SAVE}{text}{_RESTORE}")
            self._lines = lines

    def close(self) -> None:
        """Give the lines back."""
        if self._lines:
            with contextlib.suppress(OSError):
                self._write(f"{_SAVE}\x1b[r\x1b[{self._lines - _HEIGHT + 1};1H\x1b[J{_RESTORE}")

    def _write(self, text: str) -> None:
        os.write(self._descriptor, text.encode())

    def _text(self) -> tuple[str, str]:
        if not self._recent:
            return f"step {self._steps:,} | warming up", ""
        row = self._report.row_of(self._recent)
        return " | ".join([f"step {self._steps:,}", *_rates(row)]), " | ".join(_causes(row))


def _rates(row: Row) -> Iterator[str]:
    assert row.watch
    yield f"{format_number(row.watch.mean_step_ms or 0)} ms"
    if rate := row.tokens_per_s or row.samples_per_s:
        yield f"{count(rate)} {'tokens' if row.tokens_per_s else 'samples'}/s"
    if row.mfu:
        yield f"MFU {percent(row.mfu)}"
    if row.watch.gpu_busy is not None:
        yield f"GPU {percent(row.watch.gpu_busy)}" + (f" {row.power_w:.0f} W" if row.power_w else "")
    yield f"peak {size(row.memory.peak_bytes or row.memory.process_bytes)}"
    if padding := row.observed.get("padding"):
        yield f"{percent(padding)} padding"


def _causes(row: Row) -> Iterator[str]:
    assert row.watch
    for found in row.watch.bottlenecks[:1]:
        yield f"bottleneck: {NAMES[found.cause]} ({speedup(found)})"
    shares = row.watch.shares.items()
    yield " ".join(f"{phase} {percent(share)}" for phase, share in shares if share and share >= 0.01)
