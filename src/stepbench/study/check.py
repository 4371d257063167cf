"""Whether rows compute the same thing: which row is held to which, and the verdict."""

from collections.abc import Iterator, Sequence

import numpy as np

from stepbench.axes import optimizer, preserved, row_id
from stepbench.axes.parallel import has_ranks
from stepbench.axes.phases import OPTIMIZER_ALONE
from stepbench.core.results import SINGLE_PROCESS, Check, Difference, Fingerprint, Row, Variant
from stepbench.core.sketch_table import decode
from stepbench.study.differences import BY_QUANTITY, badness, same_start

# From a typical tolerance above both, the user is told what a match is worth.
_COARSE, _COARSE_ROUNDOFFS = 0.02, 64

_Trusted = Sequence[tuple[Row, Fingerprint]]


def _shared(one: Row, other: Row) -> frozenset[str]:
    return preserved(_as_asked(one), _as_asked(other))


def _as_asked(row: Row) -> Variant:
    """A function's own optimizer changes only with --set, which is taken to preserve the update."""
    return {**row.variant, **optimizer.UNSET} if row.observed.get("own_optimizer") else row.variant


def has_partner(row: Row, group: Sequence[Row]) -> bool:
    """Whether a fingerprint of the row could be compared with anything."""
    if row.variant["phases"] == OPTIMIZER_ALONE:
        return bool(row.variant["optimizer_impl"] != "loop")
    return has_ranks(row.variant) or any(other is not row and _shared(other, row) for other in group)


def check_group(group: Sequence[Row]) -> None:
    """Hold each row that has a fingerprint to earlier ones that passed."""
    if any(row.variant["phases"] == OPTIMIZER_ALONE for row in group):
        _check_against_the_loop(group)
        return
    trusted: dict[str, tuple[Row, Fingerprint]] = {}
    for row in group:
        if row.fingerprint is None:
            continue
        row.check = _check(row, row.fingerprint, list(trusted.values()))
        if not row.failed_check:
            trusted[row.id] = row, row.fingerprint
        # A reference has nothing before it, so it is vouched for by the rows that agree with it.
        for difference in _differences(row.check).values():
            if difference.reference == SINGLE_PROCESS:
                continue
            other = trusted[difference.reference][0]
            reference, has_own_reason = other.check, has_ranks(other.variant) and row.check.verdict != "match"
            if reference.verdict == "skipped" and not (_differences(reference) or has_own_reason):
                reference.verdict = "match" if row.check.verdict == "match" else "skipped"
                reference.reason = "other rows are checked against this one."


def _check_against_the_loop(group: Sequence[Row]) -> None:
    """Each fingerprint brings the loop's update along, so the loop need not be a row."""
    for row in group:
        if (own := row.fingerprint) is None:
            continue
        loop_id = row_id(row.model, {**row.variant, "optimizer_impl": "loop"})
        found = BY_QUANTITY["update"](loop_id, own.model_copy(update={"update": own.loop_update}), own)
        if not isinstance(found, Difference):
            row.check = Check(verdict="skipped", reason=found)
        elif badness(found) > 1:
            row.check = Check(verdict="mismatch", reason=_describe("update", found) + ".", update=found)
        else:
            row.check = Check(verdict="match", update=found)
            for loop in (other for other in group if other.id == loop_id and not other.failed_check):
                loop.check = Check(verdict="match", reason="other rows are checked against this one.")


def _differences(check: Check) -> dict[str, Difference]:
    return {quantity: getattr(check, quantity) for quantity in BY_QUANTITY if getattr(check, quantity)}


def _check(row: Row, own: Fingerprint, trusted: _Trusted) -> Check:
    if own.loss is None or (own.gradients and not np.isfinite(decode(own.gradients)).all()):
        what = "loss is" if own.loss is None else "gradients are"
        return Check(verdict="non-finite", reason=f"the first step's {what} NaN or infinite.")

    check, notes = Check(verdict="skipped"), dict[str, str]()
    for quantity, compare in BY_QUANTITY.items():
        for reference, theirs in _references(row, own, trusted, quantity):
            found = compare(reference, theirs, own)
            if isinstance(found, str):
                notes[quantity] = found
            elif found and badness(found) >= badness(getattr(check, quantity)):
                setattr(check, quantity, found)

    compared = _differences(check)
    # An update is taken on made-up gradients, so it cannot vouch for a model's own.
    unseen = [note for quantity, note in notes.items() if quantity not in (*compared, "update")]
    if failed := [_describe(name, found) for name, found in compared.items() if badness(found) > 1]:
        check.verdict, check.reason = "mismatch", "; ".join(failed) + "."
    elif unseen:
        check.reason = unseen[0]
    elif has_ranks(row.variant) and not (own.single and same_start(own.single, own)):
        why = own.single_note or "the model is not built the same twice from one seed."
        check.reason = f"it could not be held to a single process: {why}"
    elif compared:
        remarks = [note for quantity, note in notes.items() if quantity not in compared]
        check.verdict, check.reason = "match", " ".join(remarks + _coarseness(check.gradients, own)) or None
    elif any(_shared(other, row) for other, _ in trusted):
        check.reason = "its starting weights or batch differ from those of the rows before it."
    else:
        check.reason = "no other row computes the same thing."
    return check


def _references(
    row: Row, own: Fingerprint, trusted: _Trusted, quantity: str
) -> Iterator[tuple[str, Fingerprint]]:
    """The first comparable row, and the first in the same precision, which allows a closer look."""
    if own.single and same_start(own.single, own):
        yield SINGLE_PROCESS, own.single
    first = True
    for other, theirs in trusted:
        same_precision = other.variant.get("precision") == row.variant.get("precision")
        wanted = (first or same_precision) and quantity in _shared(other, row)
        if wanted and same_start(theirs, own):
            yield other.id, theirs
            if same_precision:
                return
            first = False


def _coarseness(found: Difference | None, own: Fingerprint) -> list[str]:
    if not (found and found.typical_tolerance and found.norm_tolerance):
        return []
    if found.typical_tolerance < max(_COARSE, _COARSE_ROUNDOFFS * own.compute_roundoff):
        return []
    return [
        f"these gradients are sensitive to rounding, so an error under {_percent(found.typical_tolerance)} "
        f"in direction or {_percent(found.norm_tolerance)} in norm could pass."
    ]


def _describe(quantity: str, found: Difference) -> str:
    what = f"the {'gradient' if quantity == 'gradients' else quantity}"
    what += f" of {found.tensor}" if found.tensor else ""
    if found.error is None:
        return f"{what} is not finite"
    if not found.tolerance and quantity == "update":
        return f"{found.tensor} is trained in only one of the two rows"
    amount = "about " * (quantity != "loss") + _percent(found.error)  # projections only estimate it
    return f"{what} is off by {amount} (rounding explains {_percent(found.tolerance)})"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
