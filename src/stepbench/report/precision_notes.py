"""What a row says of nf4, FP8 and Liger: what really ran, and how far the numbers are from exact ones."""

from collections.abc import Iterator

from stepbench.axes import approximated
from stepbench.axes.optimizer import APPROXIMATED
from stepbench.axes.phases import OPTIMIZER_ALONE
from stepbench.axes.precision import is_fp8
from stepbench.axes.quantize import is_quantized
from stepbench.report.labels import Labels
from stepbench.results.differences import percent
from stepbench.results.row import Approximation, Row

_NEGLIGIBLE = 1e-6


def recipe_notes(row: Row) -> Iterator[str]:
    """Yield notes on how many layers are in 4 or 8 bits, and on the kernels of Liger that ran."""
    seen = row.observed
    if count := seen.get("nf4_linears"):
        nested = ", with double quantization" if seen.get("nf4_double_quant") else ""
        yield _converted(row, count, f"NF4{nested}, and compute in {seen.get('nf4_compute_dtype')}")
    if kind := seen.get("own_quantization"):
        yield f"the function has quantized its model itself, in {kind}."
    if count := seen.get("fp8_linears"):
        share = f", with {share_:.0%} of the matmul FLOPs" if (share_ := seen.get("fp8_share")) else ""
        pads = " torchao pads their tokens to a multiple of 16." if seen.get("fp8_pads") else ""
        yield _converted(row, count, f"FP8{share}") + pads
    if names := seen.get("liger_kernels"):
        yield f"Liger's kernels ran: {', '.join(map(str, names))}."


def _converted(row: Row, count: int, how: str) -> str:
    """Count the converted layers, and name the others, since the choice of a head is only a guess."""
    linears, names = row.observed.get("linears", 0), row.observed.get("unconverted_linears") or []
    more = f" and {rest} more" if (rest := linears - count - len(names)) > 0 else ""
    left_out = f" Left out: {', '.join(map(str, names))}{more}." if names else ""
    return f"{count} of {linears} linear layers are in {how}.{left_out}"


def approximation_notes(row: Row, labels: Labels) -> Iterator[str]:
    """Yield the measured errors of a row that changes the numbers, or else how to measure them."""
    if found := row.check.approximation:
        other = f"row {labels.number(found.reference)}" if found.reference in labels else "the exact step"
        yield f"approximate: against {other}, {errors(found)}."
        if _is_of_random_weights(row):
            yield (
                "that error is with random weights, and can be far from a trained model's: a deep random "
                "model magnifies any change. --weights pretrained measures a checkpoint's."
            )
    elif not row.failed_check and (cause := _cause(row)):
        name, flag = cause
        yield f"{name} changes the numbers. `stepbench run` with {flag} measures by how much."


def _is_of_random_weights(row: Row) -> bool:
    """Whether the row has an error that depends on the weights, and those are random."""
    found = row.check.approximation
    return bool(found and found.loss is not None and row.observed.get("random_weights"))


def _cause(row: Row) -> tuple[str, str] | None:
    """Return what makes the row approximate, and the flag that compares it with an exact row."""
    precision = row.variant.get("precision")
    if is_quantized(row.variant) and row.variant.get("phases") != OPTIMIZER_ALONE:
        is_loaded = row.observed.get("random_weights") is False  # perhaps from a checkpoint in 4 bits
        return "nf4", "--quantize off,nf4" + (" on an unquantized checkpoint" if is_loaded else "")
    if is_fp8(precision):
        return "FP8", f"--precision {'bf16-mixed' if precision == 'fp8' else 'bf16-true'},{precision}"
    if exact := APPROXIMATED.get(optimizer := row.variant.get("optimizer") or ""):
        return optimizer, f"--optimizer {exact},{optimizer}"
    return None


def errors(found: Approximation) -> str:
    """Return a clause such as "the error is 0.1% in the loss and about 12% in the gradients"."""
    named = {"the loss": found.loss, "the gradients": found.gradients, "the update": found.update}
    shown = {name: error for name, error in named.items() if error is not None and error >= _NEGLIGIBLE}
    parts = [
        # Projections only estimate a tensor's error.
        f"{'' if name == 'the loss' else 'about '}{percent(error)} in {name}"
        for name, error in shown.items()
    ]
    if not parts:
        return "no error showed in this step"
    return f"the error is {', '.join(parts[:-1])}{' and ' if parts[1:] else ''}{parts[-1]}"


def changed_numbers(row: Row, baseline: Row) -> str:
    """Return a clause for a conclusion if the row only approximates the baseline, and else ""."""
    if not approximated(row.variant, baseline.variant):
        return ""
    found = row.check.approximation
    amount = errors(found) if found else "by an error that was not measured"
    return f"it changes the numbers ({amount}{', with random weights' if _is_of_random_weights(row) else ''})"
