"""The notes on a script's row: how its largest batch was found, what ran, and what remains in doubt."""

from collections.abc import Iterator
from typing import Any

from stepbench.base.numbers import size
from stepbench.results.row import Row

_FIELDS_SHOWN = 2
_NOTABLE_LOADING = 0.1  # of the step. Without workers, loading takes turns with launching the kernels
_SIMULATED = {"yes": "what was simulated fits.", "marginal": "what was simulated may fit."}


def script_notes(row: Row) -> Iterator[str]:
    observed = row.observed
    if "simulated_updates" not in observed:
        return
    yield from map(_scan_note, observed["scans"])
    if "inputs" in observed and not any(scan["use"] == "training" for scan in observed["scans"]):
        yield (
            "the training batches come from no DataLoader, so no data was scanned. The largest that ran: "
            f"{_shapes(observed['inputs'])}."
        )
    each = f" of {observed['micro_batches']} micro-batches" if observed["micro_batches"] > 1 else ""
    evaluation = ", and its evaluation" if observed["evaluated"] else ". It was not seen to evaluate"
    updates = f"{observed['simulated_updates']:,} updates{each}"
    yield f"the peak covers the script's setup and {updates}{evaluation}."
    if "techniques" in observed and (boosted := observed.get("steady_memory")):
        yield (
            f"boost runs its first steps as written, and the memory covers those too. The later ones peak at "
            f"{size(boosted['peak_bytes'])}, and reserve {size(boosted['reserved_bytes'])}."
        )
    yield from _time_notes(row)
    for doubt in observed.get("doubts", ()):
        yield f"it may need more: {doubt}"
    if "estimated_as" not in observed and (verdict := _SIMULATED.get(observed.get("stand_in_fits", ""))):
        yield verdict
    if row.fits in ("no", "marginal"):
        yield 'to try other settings, pass the script its flags, as in "train.py --batch {b}" --set b=4,8.'


def _time_notes(row: Row) -> Iterator[str]:
    """Say which batches the time is for, and whether loading them would hold the GPU up."""
    for scan in row.observed["scans"] if row.step_ms else ():
        if "sampled" not in scan:
            continue
        if (padding := row.observed.get("padding")) or not scan["one_shape"]:
            padded = f", which are {padding:.0%} padding" if padding else ""
            yield f"the time is for the mean of {scan['sampled']:,} of the loader's own batches{padded}."
        load_ms, workers = scan["load_ms"] or 0, scan["workers"]
        assert row.step_ms
        if load_ms > row.step_ms.median * (1 if workers else _NOTABLE_LOADING):
            effect = "The GPU would wait for them" if load_ms > row.step_ms.median else "That may add to it"
            yield (
                f"the time leaves out loading an update's batches, which takes {load_ms:,.1f} ms on this "
                f"machine with num_workers={workers}. {effect}."
            )


def _scan_note(scan: dict[str, Any]) -> str:
    count, total = scan["examples"], scan["of_examples"]
    if scan["complete"]:
        extent = f"all {count:,} examples"
    else:
        extent = f"{count:,} of {total:,} examples" if total else f"the first {count:,} examples"
    if scan["one_shape"]:
        how = "They have one shape"
    elif scan["order"] == "shuffled":
        how = "Any of them may meet, so the largest were put into one batch"
    elif scan["order"] == "fixed":
        how = "Their order is fixed, and the largest batch is"
    else:
        how = "The largest batch of that epoch is"
    return f"{scan['use']} data: scanned {extent}. {how}: {_shapes(scan['largest'])}."


def _shapes(shapes: dict[str, list[int]]) -> str:
    largest = [item for item in shapes.items() if len(item[1]) > 1 or len(shapes) == 1][:_FIELDS_SHOWN]
    texts = [
        f"{'' if name.isdigit() else name} {'×'.join(map(str, shape))}".strip() for name, shape in largest
    ]
    return ", ".join(texts) or "unknown"
