"""Whether rows compute the same thing, from their fingerprints. docs/check.md gives the method."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stepbench.axes import preserved
from stepbench.core.results import Check, Difference, Fingerprint, Row
from stepbench.core.sketch_table import PROJECTIONS, Table, decode, distances

# How many times its measured noise a tensor may be off. benchmarks/check_margins.py shows the room
# that this leaves on both sides.
_MARGIN = 4.0
_LOSS_MARGIN = 8.0  # one number's noise is known less well than a tensor's
_OWN_NOISE_CAP = 4.0  # a noisy variant may widen its own tolerance only this much
_NO_SIGNAL = 0.25  # noise, as a share of the norm, from which a gradient is mostly rounding error
_BLIND = 0.5  # a typical tolerance from which a match would say nothing
_UPDATE_FLOOR = 2e-4  # Adam's bias correction in fp32 is only this exact

_QUANTITIES = ("loss", "gradients", "update")


class _Sample(NamedTuple):
    row: Row
    print: Fingerprint


def has_partner(row: Row, group: Sequence[Row]) -> bool:
    """Whether a fingerprint of the row could be compared with anything."""
    return any(other is not row and preserved(other.variant, row.variant) for other in group)


def check_group(group: Sequence[Row]) -> None:
    """Hold each row that has a fingerprint to earlier ones that passed."""
    trusted: list[_Sample] = []
    for row in group:
        if row.fingerprint is None:
            continue
        sample = _Sample(row, row.fingerprint)
        row.check = _check(sample, trusted)
        if not row.failed_check:
            trusted.append(sample)

    by_id = {row.id: row for row in group}
    for row in group:
        for quantity in _QUANTITIES if row.failed_check or row.check.verdict == "match" else ():
            difference = getattr(row.check, quantity)
            reference = by_id[difference.reference] if difference else None
            if reference and reference.check.verdict == "skipped":
                reference.check.reason = "other rows are checked against this one."
                reference.check.verdict = "skipped" if row.failed_check else "match"


def _check(sample: _Sample, trusted: Sequence[_Sample]) -> Check:
    own = sample.print
    if own.loss is None or (own.gradients and not np.isfinite(decode(own.gradients)).all()):
        what = "loss is" if own.loss is None else "gradients are"
        return Check(verdict="non-finite", reason=f"the first step's {what} NaN or infinite.")

    check, notes = Check(verdict="skipped"), []
    for quantity in _QUANTITIES:
        for reference in _references(sample, trusted, quantity):
            found = _COMPARE[quantity](reference, sample)
            if isinstance(found, str):
                notes.append(found)
            elif found and _badness(found) >= _badness(getattr(check, quantity)):
                setattr(check, quantity, found)

    compared = {quantity: getattr(check, quantity) for quantity in _QUANTITIES if getattr(check, quantity)}
    if failed := [_describe(name, found) for name, found in compared.items() if _badness(found) > 1]:
        check.verdict, check.reason = "mismatch", "; ".join(failed) + "."
    elif compared:
        check.verdict, check.reason = "match", " ".join(dict.fromkeys(notes)) or None
    else:
        check.reason = notes[0] if notes else _why_alone(sample, trusted)
    return check


def _why_alone(sample: _Sample, trusted: Sequence[_Sample]) -> str:
    if any(preserved(other.row.variant, sample.row.variant) for other in trusted):
        return "its starting weights or batch differ from those of the rows before it."
    return "no other row computes the same thing."


def _references(sample: _Sample, trusted: Sequence[_Sample], quantity: str) -> Iterator[_Sample]:
    """The first comparable row, and the first in the same precision, which allows a closer look."""
    precision, first = sample.row.variant.get("precision"), True
    for other in trusted:
        same_precision = other.row.variant.get("precision") == precision
        comparable = (first or same_precision) and quantity in preserved(
            other.row.variant, sample.row.variant
        )
        if comparable and _same_start(other.print, sample.print):
            yield other
            if same_precision:
                return
            first = False


def _same_start(one: Fingerprint, other: Fingerprint) -> bool:
    # By position and not by name, so that wrapping a layer does not hide a change from the check.
    if one.sizes != other.sizes or one.batch_digest != other.batch_digest:
        return False
    first, second = decode(one.start), decode(other.start)
    roundoff = max(one.weight_roundoff, other.weight_roundoff)
    return first.shape == second.shape and bool(
        (distances(first, second) <= _MARGIN * roundoff * first[:, 0]).all()
    )


def _noise(reference: Fingerprint, own: Fingerprint, theirs: Table, ours: Table) -> Table:
    if own.compute_roundoff != reference.compute_roundoff:
        return np.maximum(theirs, ours)
    return np.clip(ours, theirs, _OWN_NOISE_CAP * theirs)


def _unless_random(reference: _Sample, sample: _Sample, found: Difference) -> Difference | str:
    if _badness(found) > 1 and reference.print.random_draws != sample.print.random_draws:
        return "the model draws random numbers even with dropout off, and the rows draw different ones."
    return found


def _loss(reference: _Sample, sample: _Sample) -> Difference | str:
    theirs, ours = reference.print, sample.print
    assert theirs.loss is not None and ours.loss is not None
    noise = _noise(theirs, ours, np.array([theirs.loss_noise]), np.array([ours.loss_noise]))
    size = np.array([abs(theirs.loss)])
    # The loss itself may be rounded to the arithmetic's type.
    tolerance = np.maximum(
        _LOSS_MARGIN * noise, 2 * max(theirs.compute_roundoff, ours.compute_roundoff) * size
    )
    found = _worst(reference, np.array([abs(ours.loss - theirs.loss)]), tolerance, size)
    return _unless_random(reference, sample, found)


def _gradients(reference: _Sample, sample: _Sample) -> Difference | str | None:
    theirs, ours = reference.print, sample.print
    shared, in_theirs, in_ours = np.intersect1d(theirs.trainable, ours.trainable, return_indices=True)
    if not (theirs.gradients and ours.gradients and len(shared)):
        return None
    expected, seen = decode(theirs.gradients)[in_theirs], decode(ours.gradients)[in_ours]
    their_noise, our_noise = (
        np.array(theirs.gradient_noise)[in_theirs],
        np.array(ours.gradient_noise)[in_ours],
    )
    norms, sizes = expected[:, 0], np.array(ours.sizes)[shared]
    roundoff = max(theirs.compute_roundoff, ours.compute_roundoff)

    noise = _noise(theirs, ours, their_noise, our_noise)
    # A gradient that is zero in exact arithmetic, such as a key bias's, is all rounding error.
    no_signal = their_noise >= _NO_SIGNAL * norms
    noise = np.where(no_signal, np.maximum(their_noise, our_noise), noise)
    usual = float(np.median(noise[~no_signal] / norms[~no_signal])) if not no_signal.all() else 0.0
    noise = np.maximum(noise, max(usual, roundoff) * norms)
    # A few numbers can be near zero by chance, so they get the error of an ordinary entry.
    ordinary_entry = float(np.median(norms / np.sqrt(np.maximum(sizes, 1))))
    by_chance = (sizes < PROJECTIONS) | no_signal
    noise = np.maximum(noise, by_chance * max(usual, roundoff) * ordinary_entry * np.sqrt(sizes))

    found = _worst(
        reference, distances(expected, seen), _MARGIN * noise, norms, [ours.names[i] for i in shared]
    )
    if _badness(found) <= 1 and (found.typical_tolerance or 0) > _BLIND:
        return "the gradients are too sensitive to rounding to be compared in this precision."
    return _unless_random(reference, sample, found)


def _update(reference: _Sample, sample: _Sample) -> Difference | str | None:
    theirs, ours = reference.print, sample.print
    if note := ours.update_note or theirs.update_note:
        return f"the update could not be checked ({note})."
    if not (theirs.update and ours.update) or theirs.trainable != ours.trainable:
        return None
    expected, seen = decode(theirs.update), decode(ours.update)
    if not np.isfinite(expected).all():
        return "the update could not be checked: the reference's is not finite."
    changes = np.linalg.norm(expected[:, 1:], axis=1)
    roundoff = max(theirs.weight_roundoff, ours.weight_roundoff)
    tolerance = _MARGIN * roundoff * expected[:, 0] + max(2 * _MARGIN * roundoff, _UPDATE_FLOOR) * changes
    return _worst(
        reference, distances(expected, seen), tolerance, changes, [ours.names[i] for i in ours.trainable]
    )


_COMPARE = {"loss": _loss, "gradients": _gradients, "update": _update}


def _worst(
    reference: _Sample, errors: Table, tolerances: Table, sizes: Table, names: Sequence[str] = ()
) -> Difference:
    errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
    with np.errstate(divide="ignore", invalid="ignore"):
        index = int(np.argmax(np.where(errors > 0, errors / tolerances, 0)))
    size = float(sizes[index]) or 1.0
    nonzero = sizes > 0
    return Difference(
        reference=reference.row.id,
        error=float(errors[index]) / size if np.isfinite(errors[index]) else None,
        tolerance=float(tolerances[index]) / size,
        tensor=names[index] if names else None,
        typical_tolerance=float(np.median(tolerances[nonzero] / sizes[nonzero]))
        if names and nonzero.any()
        else None,
    )


def _badness(difference: Difference | None) -> float:
    """The error in tolerances: above 1 fails."""
    if difference is None or difference.error == 0:
        return 0.0
    return (
        np.inf
        if difference.error is None or not difference.tolerance
        else difference.error / difference.tolerance
    )


def _describe(quantity: str, found: Difference) -> str:
    what = f"the {quantity.removesuffix('s') if quantity == 'gradients' else quantity}"
    what += f" of {found.tensor}" if found.tensor else ""
    if found.error is None:
        return f"{what} is not finite"
    return f"{what} is off by {_percent(found.error)} (rounding explains {_percent(found.tolerance)})"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
