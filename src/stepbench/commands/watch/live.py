"""`watch --live`: the figures of the latest steps, on the terminal's last line."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterator

from stepbench.base.numbers import format_number, size
from stepbench.commands.watch.sentences import percent
from stepbench.report.labels import count
from stepbench.spec.watch_protocol import STEP_PHASES, StepReport

_RECENT_STEPS, _REFRESH_S = 50, 0.5
# Save and restore the cursor, so that the script's own output goes on where it was.
_SAVE, _RESTORE = "\x1b7", "\x1b8"


class LiveLine:
    """Keeps the last line of a terminal out of its scrolling, and shows the figures there."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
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
            if lines < 3:
                return
            # A line down and up again first, in case the cursor is on the last one.
            reserve = f"\x1bD\x1bM{_SAVE}\x1b[1;{lines - 1}r{_RESTORE}" if lines != self._lines else ""
            text, self._lines = " | ".join(self._figures())[: columns - 1], lines
            self._write(f"{reserve}{_SAVE}\x1b[{lines};1H\x1b[2K\x1b[7m{text}\x1b[0m{_RESTORE}")

    def close(self) -> None:
        """Give the line back."""
        if self._lines:
            with contextlib.suppress(OSError):
                self._write(f"{_SAVE}\x1b[r\x1b[{self._lines};1H\x1b[2K{_RESTORE}")

    def _write(self, text: str) -> None:
        os.write(self._descriptor, text.encode())

    def _figures(self) -> Iterator[str]:
        yield f"step {self._steps:,}"
        if not (steps := self._recent):
            yield "warming up"
            return
        by_phase = [sum(step.phases_ms[at] or 0 for step in steps) for at in range(len(STEP_PHASES))]
        total_ms, tokens = sum(by_phase), sum(step.tokens for step in steps)
        yield f"{format_number(total_ms / len(steps))} ms"
        samples = sum(step.loaded for step in steps) or sum(step.rows for step in steps)
        if tokens or samples:
            yield f"{count(1000 * (tokens or samples) / total_ms)} {'tokens' if tokens else 'samples'}/s"
        if all(step.positions for step in steps):
            yield f"{percent(1 - tokens / sum(step.positions or 0 for step in steps))} padding"
        shares = zip(STEP_PHASES, by_phase, strict=True)
        yield " ".join(f"{phase} {percent(ms / total_ms)}" for phase, ms in shares if ms >= total_ms / 100)
        yield f"peak {size(steps[-1].peak_bytes or steps[-1].peak_rss_bytes)}"
