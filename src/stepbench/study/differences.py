"""How far two fingerprints are apart, and how far rounding alone could put them.

Each function gives a Difference, a sentence on why there is none, or None where it does not apply.
docs/check.md gives the method, and benchmarks/check_margins.py the room that the margins leave.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from stepbench.core.results import Difference, Fingerprint
from stepbench.core.sketch_table import PROJECTIONS, Table, decode, distances, gradient_distances

_MARGIN = 4.0  # how many times its measured noise a tensor may be off
_SCALAR_MARGIN = 8.0  # the noise of one number, such as a loss or a norm, is known less well
_OWN_NOISE_CAP = 4.0  # a noisy variant may widen its own tolerance only this much
_NO_SIGNAL = 0.5  # noise, as a share of the norm, from which a gradient is mostly rounding error
_BLIND = 0.5  # a typical tolerance from which a match would say nothing
_MOST_DIRECTIONS = 256  # that a gradient's noise is trusted to spread over
_SAME_LOSS = 2**-20
_UPDATE_FLOOR = 2e-4  # Adam's bias correction in fp32 is only this exact

Found = Difference | str | None


def same_start(one: Fingerprint, other: Fingerprint) -> bool:
    # By position and not by name, so that wrapping a layer does not hide a change from the check.
    if one.sizes != other.sizes or one.batch_digest != other.batch_digest:
        return False
    first, second = decode(one.start), decode(other.start)
    allowed = _MARGIN * max(one.weight_roundoff, other.weight_roundoff) * first[:, 0]
    return first.shape == second.shape and bool((distances(first, second) <= allowed).all())


def badness(difference: Difference | None) -> float:
    """The error in tolerances: above 1 fails."""
    if difference is None or difference.error == 0:
        return 0.0
    if difference.error is None or not difference.tolerance:
        return np.inf
    return difference.error / difference.tolerance


def _loss(reference: str, theirs: Fingerprint, ours: Fingerprint) -> Found:
    assert theirs.loss is not None and ours.loss is not None
    noise = _noise(theirs, ours, np.array([theirs.loss_noise]), np.array([ours.loss_noise]))
    size = np.array([abs(theirs.loss)])
    # The loss itself may be rounded to the arithmetic's type, where one last digit is up to two roundoffs.
    tolerance = np.maximum(_SCALAR_MARGIN * noise, _MARGIN * _roundoff(theirs, ours) * size)
    found = _worst(reference, np.array([abs(ours.loss - theirs.loss)]), tolerance, size)
    return _unless_random(theirs, ours, found)


def _gradients(reference: str, theirs: Fingerprint, ours: Fingerprint) -> Found:
    shared, in_theirs, in_ours = np.intersect1d(theirs.trainable, ours.trainable, return_indices=True)
    if not (theirs.gradients and ours.gradients and len(shared)):
        return None
    expected, seen = decode(theirs.gradients)[in_theirs], decode(ours.gradients)[in_ours]
    if not (expected.any() or seen.any()):
        return "all gradients are zero, as with a contrastive loss over one pair, so agreeing shows nothing."
    norms, sizes, roundoff = expected[:, 0], np.array(ours.sizes)[shared], _roundoff(theirs, ours)
    names = [ours.names[position] for position in shared]

    their_noise = np.array(theirs.gradient_noise)[in_theirs]
    our_noise = np.array(ours.gradient_noise)[in_ours]
    # A gradient that is zero in exact arithmetic, such as a key bias's, is all rounding error.
    signal = their_noise < _NO_SIGNAL * norms
    noise = np.where(signal, _noise(theirs, ours, their_noise, our_noise), np.maximum(their_noise, our_noise))
    usual = max(roundoff, _usual_share(noise[signal], norms[signal]))
    # A few numbers can be near zero by chance, so they get the error of an ordinary entry.
    ordinary = np.median(norms / np.sqrt(np.maximum(sizes, 1))) * np.sqrt(sizes)
    scale = np.where((sizes < PROJECTIONS) | ~signal, np.maximum(norms, ordinary), norms)
    noise = np.maximum(noise, usual * scale)
    found = _worst(reference, gradient_distances(expected, seen), _MARGIN * noise, norms, names)

    # Rounding can turn a gradient far, in a deep 16-bit model or where it flips ReLUs, and yet hardly
    # change its length. So the norms get a tolerance of their own.
    their_lengths, our_lengths = np.array(theirs.norm_noise)[in_theirs], np.array(ours.norm_noise)[in_ours]
    lengths = _noise(theirs, ours, their_lengths, our_lengths)
    # Three passes put some tensor's noise far too low by chance, so none is taken to be below the usual.
    usual_length = _usual_share(lengths[signal], norms[signal])
    allowances = [
        _SCALAR_MARGIN * np.maximum(lengths, usual_length * norms),
        _MARGIN * roundoff * norms,
        _MARGIN * noise / np.sqrt(np.clip(sizes, 1, _MOST_DIRECTIONS)),  # its part along the gradient
        noise * np.divide(noise, norms, out=np.full_like(noise, _MARGIN), where=signal),  # and across it
    ]
    by_norm = _worst(reference, np.abs(seen[:, 0] - norms), np.max(allowances, axis=0), norms, names)
    typical = {"typical_tolerance": found.typical_tolerance, "norm_tolerance": by_norm.typical_tolerance}
    found = max(found, by_norm, key=badness).model_copy(update=typical)

    if badness(found) <= 1 and min(found.typical_tolerance or 0, found.norm_tolerance or 0) > _BLIND:
        return "the gradients are too sensitive to rounding to be compared in this precision."
    return _unless_random(theirs, ours, found)


def _update(reference: str, theirs: Fingerprint, ours: Fingerprint) -> Found:
    if note := ours.update_note or theirs.update_note:
        return f"the update could not be checked ({note})."
    if frozen_in_one := set(theirs.trainable) ^ set(ours.trainable):
        return Difference(reference=reference, error=1, tolerance=0, tensor=ours.names[min(frozen_in_one)])
    if not (theirs.update and ours.update):
        return None
    expected, seen = decode(theirs.update), decode(ours.update)
    if not np.isfinite(expected).all():
        return "the update could not be checked: the reference's is not finite."
    changes = np.linalg.norm(expected[:, 1:], axis=1)
    if not (changes.any() or seen[:, 1:].any()):
        return "the update could not be checked: it leaves the weights as they are."
    roundoff = max(theirs.weight_roundoff, ours.weight_roundoff)
    tolerance = _MARGIN * roundoff * expected[:, 0] + max(2 * _MARGIN * roundoff, _UPDATE_FLOOR) * changes
    names = [ours.names[position] for position in ours.trainable]
    return _worst(reference, distances(expected, seen), tolerance, changes, names)


BY_QUANTITY: dict[str, Callable[[str, Fingerprint, Fingerprint], Found]] = {
    "loss": _loss,
    "gradients": _gradients,
    "update": _update,
}


def _usual_share(noise: Table, norms: Table) -> float:
    return float(np.median(noise / norms)) if len(norms) else 0.0


def _roundoff(one: Fingerprint, other: Fingerprint) -> float:
    return max(one.compute_roundoff, other.compute_roundoff)


def _noise(reference: Fingerprint, own: Fingerprint, theirs: Table, ours: Table) -> Table:
    if own.compute_roundoff != reference.compute_roundoff:
        return np.maximum(theirs, ours)
    return np.clip(ours, theirs, _OWN_NOISE_CAP * theirs)


def _unless_random(theirs: Fingerprint, ours: Fingerprint, found: Difference) -> Found:
    # Draws that leave the loss as it is explain nothing.
    same_loss = math.isclose(theirs.loss or 0, ours.loss or 0, rel_tol=_SAME_LOSS)
    if badness(found) > 1 and theirs.random_draws != ours.random_draws and not same_loss:
        return "the model draws random numbers even with dropout off, and the rows draw different ones."
    return found


def _worst(
    reference: str, errors: Table, tolerances: Table, sizes: Table, names: Sequence[str] = ()
) -> Difference:
    errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
    with np.errstate(divide="ignore", invalid="ignore"):
        index = int(np.argmax(np.where(errors > 0, errors / tolerances, 0)))
    size = float(sizes[index]) or 1.0
    relative = tolerances[sizes > 0] / sizes[sizes > 0]
    return Difference(
        reference=reference,
        error=float(errors[index]) / size if np.isfinite(errors[index]) else None,
        tolerance=float(tolerances[index]) / size,
        tensor=names[index] if names else None,
        typical_tolerance=float(np.median(relative)) if names and len(relative) else None,
    )
