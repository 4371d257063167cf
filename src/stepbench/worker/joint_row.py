"""One row from those that each rank made of its own process."""

import socket
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from stepbench.core.rank_figures import straggler
from stepbench.core.results import Rank, RankSamples, Row
from stepbench.worker.team import Team

_ADDED_UP = ("samples_per_step", "tokens_per_step", "flops_per_step", "power_w")


def joint_row(own: Row, team: Team, device: torch.device) -> Row:
    """Every rank must call it. The times are the slowest rank's, and the memory is the fullest one's."""
    if team.group is None:
        return own
    memory = own.memory.model_dump(include={"peak_bytes", "reserved_bytes", "process_bytes"})
    place = Rank(rank=team.rank, host=socket.gethostname(), device=str(device), **memory)
    rows = team.gather(own)
    row, processes = rows[0], [one.processes[0] for one in rows]
    samples = [(one.ranks or [RankSamples(step_ms=one.step_ms)])[0] for one in processes]
    slowest = max(processes, key=lambda one: statistics.median(one.step_ms))
    if (behind := straggler([samples])) is not None:  # all steps end together, and its phases say why
        slowest = processes[behind]
    row.ranks, row.processes = team.gather(place), [slowest.model_copy(update={"ranks": samples})]
    row.memory = max((one.memory for one in rows), key=lambda one: one.peak_bytes or 0)
    row.check = next((one.check for one in rows if one.failed_check), row.check)
    row.warnings = _warnings(rows)
    for name in _ADDED_UP:
        parts: list[Any] = [getattr(one, name) for one in rows]
        setattr(row, name, sum(parts) if all(parts) else None)
    return row


def _warnings(rows: Sequence[Row]) -> list[str]:
    """One that only some ranks have names the first of them."""
    ranks: dict[str, list[int]] = {}
    for rank, row in enumerate(rows):
        for text in dict.fromkeys(row.warnings):
            ranks.setdefault(text, []).append(rank)
    return [text if len(of) == len(rows) else f"on rank {of[0]}, {text}" for text, of in ranks.items()]
