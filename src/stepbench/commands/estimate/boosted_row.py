"""The row of a script under `boost`, from its estimates as written and boosted.

`boost` runs the first steps as written, and then checks its own passes against eager ones, with one more copy
of the gradients. So the run needs room for the script as written too. If its CUDA graphs run out of memory,
it goes on without them, so the boosted steps alone never make the verdict `no`.

The check is eager even if the script compiles its model, and so is the estimate as written.
"""

from stepbench.base.gpus import Target
from stepbench.base.numbers import size
from stepbench.results.fits import with_uncertainty, withhold_verdict
from stepbench.results.row import Fits, Row
from stepbench.spec.job import Outcome


def under_boost(written: Row, boosted: Outcome, target: Target) -> Row:
    """Return the boosted row, with the memory and the verdict of the whole run."""
    if (row := boosted.row) is None:
        failure = f"boost fails on the simulated GPU ({(boosted.reason or '').removesuffix('.')})"
        return _withheld(written, boosted.eager_because or failure, target)
    own, verdict = row.memory, _verdict(written, row, target)
    row.memory = max(own, written.memory, key=lambda memory: memory.peak_bytes or 0).model_copy()
    larger = max(own, written.memory, key=lambda memory: memory.reserved_bytes or 0)
    row.memory.reserved_bytes, row.memory.process_bytes = larger.reserved_bytes, larger.process_bytes
    doubts = [*written.observed.get("doubts", ()), *row.observed.get("doubts", ())]
    if verdict == "marginal" and _simulated(written) == _simulated(row) == "yes":
        copy = size(written.memory.bytes_of("gradients"))
        row.warnings.append(f"boost's check of its steps takes {copy} more for gradients, which may not fit.")
    row.observed.pop("stand_in_fits", None)
    row.fits = verdict
    if doubts:
        row.observed["doubts"] = list(dict.fromkeys(doubts))
        if verdict not in ("no", None):
            row.observed["stand_in_fits"], row.fits = verdict, None
    return row


def _simulated(row: Row) -> str | None:
    return row.fits or row.observed.get("stand_in_fits")


def _verdict(written: Row, boosted: Row, target: Target) -> Fits | None:
    """Return the verdict for what was simulated, whatever is in doubt."""
    first, later = _simulated(written), _simulated(boosted)
    if first == "no":
        # The first steps may not meet the largest batch, and the script's own compiled code may need less.
        has_one_shape = all(scan["one_shape"] for scan in written.observed["scans"])
        compiles = "steady_memory" in written.observed
        return "no" if (has_one_shape and not compiles) or later == "no" else "marginal"
    if first == later == "yes":
        return with_uncertainty("yes", written.memory, target, 0, written.memory.bytes_of("gradients"))
    return "marginal" if first else None


def _withheld(written: Row, reason: str, target: Target) -> Row:
    """Return the row as written, without its time and its verdict."""
    kept = {"id", "model", "variant", "source", "memory", "fits", "observed", "warnings", "check"}
    row = Row(**{name: getattr(written, name) for name in kept | {"parameters", "trainable_parameters"}})
    row.observed.pop("steady_memory", None)
    withhold_verdict(row, {"compile": "off"}, reason, target)
    return row
