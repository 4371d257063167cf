"""The conclusion of `estimate`: what fits, and which of those rows is the cheapest and the quickest."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from stepbench.axes.parallel import has_ranks
from stepbench.commands.estimate.time_tables import bounded, run_size
from stepbench.report.labels import Labels, count, same_training
from stepbench.results.row import Row
from stepbench.results.run_cost import Bounded, cost_of, hours_of, seconds_for

_MAX_NAMED = 3

Measure = Callable[[Row], Bounded | None]  # less is better


def conclusion(rows: Sequence[Row], labels: Labels, settings: Mapping[str, Any]) -> str:
    """Return the conclusion for the rows that were estimated."""
    if len(labels) == 1:
        return " ".join([_whether_it_fits(rows[0]), *_lone_run(rows[0], run_size(settings))])
    sentences = []
    trainings = same_training(rows)
    # Without a run's size, a larger batch is nearly always quicker, and the question was about memory.
    if run_size(settings) or len({row.gpu for row in rows}) > 1:
        for own in trainings if len(trainings) <= _MAX_NAMED else ():
            if text := " ".join(_choice(own, labels, run_size(settings))):
                which = labels.group(own[0], without="batch")
                sentences.append(f"For {which}: {text[0].lower()}{text[1:]}" if len(trainings) > 1 else text)
    return " ".join([*sentences, _how_many_fit(rows, labels)])


def _whether_it_fits(row: Row) -> str:
    if row.min_gpus:
        how = f" with --parallel {row.variant['parallel']}" if has_ranks(row.variant) else ""
        return f"The fewest GPUs on which it is sure to fit{how}: {row.min_gpus:,}."
    if row.min_gpus == 0:
        return "No number of GPUs is sure to fit."
    if row.max_batch:
        return f"The largest batch that is sure to fit is {row.max_batch:,}."
    answers = {"yes": "It fits.", "no": "It does not fit.", "marginal": "It is too close to call."}
    return answers[row.fits] if row.fits else "An estimate cannot tell whether it fits."


def _lone_run(row: Row, size: str) -> Iterator[str]:
    if row.duration_s:
        condition = "" if row.fits == "yes" else "If it fits, "
        yield f"{condition}{size} would take a predicted {_time_and_cost(row, ', at')}."


def _how_many_fit(rows: Sequence[Row], labels: Labels) -> str:
    verdicts = [row.fits for row in rows]
    close = f", and {verdicts.count('marginal')} may" if "marginal" in verdicts else ""
    text = f"{verdicts.count('yes')} of {len(labels)} rows will fit{close}."
    return f"{text} An estimate cannot tell for {verdicts.count(None)} of them." if None in verdicts else text


def _choice(rows: Sequence[Row], labels: Labels, size: str) -> Iterator[str]:
    """Yield the sentences that name the cheapest and the quickest of the rows that are sure to fit."""
    unit: Literal["tokens", "samples"] = (
        "tokens" if all(row.tokens_per_s for row in rows if row.step_ms) else "samples"
    )
    size = size if any(row.duration_s for row in rows) else ""  # as with --tokens for images
    time: Measure = hours_of if size else lambda row: seconds_for(row, 1, unit)
    fitting = [row for row in rows if row.fits == "yes"]
    if not (timed := _ranked(fitting, time)):
        return

    def named(some: Sequence[Row]) -> str:
        ids = {row.id for row in some}
        return _listed([_short_name(row, labels, rows) for row in rows if row.id in ids])

    def predicted(row: Row) -> str:
        rate = f"{count(getattr(row, f'{unit}_per_s'))} {unit} a second"
        return f"{_name(row, labels, rows)}, at a predicted {_time_and_cost(row) if size else rate}"

    priced = _ranked(fitting, cost_of)
    unpriced = [row for row in timed if priced and not row.cost]
    if len(rows) == 1:
        yield from _lone_run(rows[0], size)
    elif len(timed) == 1:
        yield f"The only one that is sure to fit and has a time is {predicted(timed[0])}."
    elif len(priced) > 1 and priced[0] is timed[0] and not unpriced:
        yield f"The cheapest and the quickest is {predicted(timed[0])}."
    else:
        if len(priced) > 1:
            yield f"The cheapest {'that has a price ' if unpriced else ''}is {predicted(priced[0])}."
        yield f"The quickest is {predicted(timed[0])}."
    overlaps, doubts = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for what, ranked, measure in (("cost", priced, cost_of), ("time", timed, time)):
        if close := [row for row in ranked[1:] if _overlap(measure(ranked[0]), measure(row))]:
            overlaps[f"{named(ranked[:1])} from {named(close)}"].append(what)
    for pair, measures in overlaps.items():
        yield f"The intervals do not separate {pair} in {' or '.join(measures)}."
    for what, ranked, measure in (("cheaper", priced, cost_of), ("quicker", timed, time)):
        better = _ranked(rows, measure)
        better = better[: better.index(ranked[0])] if ranked else []
        if unsure := [row for row in better if row.fits != "no"]:
            doubts[named(unsure)].append(what)
    for names, merits in doubts.items():
        yield f"Not sure to fit, though {' and '.join(merits)}: {names}."
    if unpriced:
        yield f"There is no price for {_listed(list(dict.fromkeys(str(row.gpu) for row in unpriced)))}."
    if untimed := [row for row in fitting if not time(row)]:
        yield f"There is no prediction for {named(untimed)}."


def _listed(names: list[str]) -> str:
    if len(names) > _MAX_NAMED + 1:
        names = [*names[:_MAX_NAMED], f"{len(names) - _MAX_NAMED:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _ranked(rows: Sequence[Row], measure: Measure) -> list[Row]:
    """Return the rows that have the measure, the best first."""
    found = [(value.median, row) for row in rows if (value := measure(row))]
    return [row for _, row in sorted(found, key=lambda pair: pair[0])]


def _overlap(best: Bounded | None, other: Bounded | None) -> bool:
    return bool(best and other and other.low <= best.high)


def _short_name(row: Row, labels: Labels, rivals: Sequence[Row]) -> str:
    is_only_of_gpu = row.gpu and sum(other.gpu == row.gpu for other in rivals) == 1
    return str(row.gpu) if is_only_of_gpu else f"row {labels.number(row.id)}"


def _name(row: Row, labels: Labels, rivals: Sequence[Row]) -> str:
    """Name the row with all that sets it apart, since the reader may rent a GPU by this name."""
    words = [labels.variant(row)]
    if row.variant["batch"] is None and row.max_batch:
        words.append(f"batch={row.max_batch}")
    elif len({other.variant["batch"] for other in rivals}) > 1:
        words.append(f"batch={row.variant['batch']}")
    if (row.min_gpus or 0) > 1:
        words.append(f"world-size={row.min_gpus}")
    return " ".join(filter(None, words)) or f"row {labels.number(row.id)}"


def _time_and_cost(row: Row, joint: str = " and") -> str:
    hours = hours_of(row)
    assert hours
    time = bounded(hours, "hours") if hours.median >= 1 else bounded(Bounded.of(*hours, 60), "minutes")
    return f"{time}{joint} a cost of {bounded(cost_of(row))}" if row.cost else time
