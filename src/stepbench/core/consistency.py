"""What reports and --resume take for granted in results, beyond the types of the fields."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from stepbench.core.results import Fingerprint, Results, Row, Speedup

Problems = Iterator[tuple[str, str]]  # the place, and what is wrong there

_LARGEST = 1e100  # far beyond any figure, and small enough to multiply
_USERS_OWN = {"variant", "optimizer_call", "space", "changes", "settings", "training_arguments"}
_LINE_CHARACTERS = 96  # of a fingerprint's table: 18 float32 in base64
_NUMBER, _TEXT = (float, int), (str,)
_NAMES = {str: "text", int: "a whole number", float: "a number", dict: "an object", list: "a list"}


def _all(kind: tuple[type, ...], names: str) -> dict[str, tuple[type, ...]]:
    return dict.fromkeys(names.split(), kind)


# The format leaves these objects open, so that a release can add keys. Those that are read have a type.
_VARIANT = {
    **_all(_NUMBER, "batch seq image_size audio_seconds padding world_size accumulate"),
    **_all(_TEXT, "phases precision attention compile parallel optimizer optimizer_impl train"),
    **_all(_TEXT, "checkpointing loss"),
    **_all((dict,), "optimizer_arg set"),
    "clip": (*_NUMBER, str),
    "memory_budget": (int, str),
}
_OBSERVED = {
    **_all((int,), "rank traced_rank tensors nccl_allowance_bytes"),
    **_all(_TEXT, "attention_kernel host"),
    **_all((dict,), "left_out estimated_as blocks checkpointed optimizer_call"),
    **_all((list,), "optimizers not_asked_for"),
}
_ENVIRONMENT = {
    **_all(_NUMBER, "device_bytes ram_bytes cpu_cores threads copy_gb_per_s"),
    **_all(_TEXT, "device device_name host started torch"),
    **_all((dict,), "models switches"),
}


def problems(results: Results) -> Problems:
    if place := _wild_number(results):
        yield place.strip("."), "it is NaN, infinite or absurdly large"
    yield from _types("environment", results.environment, _ENVIRONMENT)
    by_id: dict[str, Row] = {}
    for number, row in enumerate(results.rows):
        # Two searches of an estimate can end on the same row.
        if by_id.setdefault(row.id, row) is not row and by_id[row.id] != row:
            yield f"rows.{number}.id", f"another row has the id {row.id} too"
    for place, row in _placed_rows(results).items():
        yield from ((f"{place}.{field}", problem) for field, problem in _of_row(row))


def missing_rows(results: Results) -> Problems:
    ids = {row.id for row in results.rows}
    for place, row_id in _references(results):
        if row_id not in ids:
            yield place, f"no row has the id {row_id}"


def _placed_rows(results: Results) -> dict[str, Row]:
    rows = {f"rows.{number}": row for number, row in enumerate(results.rows)}
    final = results.tuning.final if results.tuning else []
    rows |= {f"tuning.final.{number}": row for number, row in enumerate(final)}
    return rows | ({"best": results.best} if results.best else {})


def _wild_number(value: Any) -> str | None:
    """The place of the first, with a dot after each part. A file has millions, so leaves take no call."""
    if isinstance(value, list):
        if set(map(type, value)) == {float} and sum(map(abs, value)) <= _LARGEST:
            return None
        parts: Any = enumerate(value)
    elif isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, BaseModel):
        parts = vars(value).items()
    else:
        return None
    for name, part in parts:
        if part is None or type(part) is str or name in _USERS_OWN:
            continue
        if isinstance(part, (int, float)):
            if not abs(part) <= _LARGEST:
                return f"{name}."
        elif part and (place := _wild_number(part)):
            return f"{name}.{place}"
    return None


def _types(place: str, values: Mapping[str, Any], kinds: Mapping[str, tuple[type, ...]]) -> Problems:
    for key, value in values.items():
        if value is not None and key in kinds and not isinstance(value, kinds[key]):
            yield f"{place}.{key}", f"it must be {_NAMES[kinds[key][0]]}"


def _of_row(row: Row) -> Problems:
    yield from _types("variant", row.variant, _VARIANT)
    yield from _types("observed", row.observed, _OBSERVED)
    if row.step_ms and row.step_ms.median <= 0:
        yield "step_ms.median", "a step's time must be above 0"
    for number, process in enumerate(row.processes):
        if not process.step_ms or min(process.step_ms) < 0:
            yield f"processes.{number}.step_ms", "it must hold times, and none below 0"
        counts = {
            tuple(len(times or ()) for times in (one.work_ms, one.passes_ms)) for one in process.ranks or ()
        }
        timed = sum(bool(one.step_ms) for one in process.ranks or ())
        if row.ranks and process.ranks and (timed != len(row.ranks) or len(counts) > 1):
            yield f"processes.{number}.ranks", "it must hold the same times for each of the row's ranks"
    for name in ("peak_bytes", "reserved_bytes", "process_bytes"):
        if (getattr(row.memory, name) or 0) < 0:
            yield f"memory.{name}", "it must not be below 0"
    if _is_impossible(row.versus_baseline):
        yield "versus_baseline.speedup", "a ratio must be above 0"
    if graph := row.graph:
        if graph.peak_bytes <= 0 or not all(0 <= live <= graph.peak_bytes for live in graph.timeline):
            yield "graph.timeline", "it must lie between 0 and the graph's peak"
        if not (len(graph.timeline) == len(graph.nodes) and 0 <= graph.peak_at < len(graph.nodes)):
            yield "graph.nodes", "they do not match the timeline and the peak's position"
    if row.fingerprint:
        yield from _of_fingerprint("fingerprint", row.fingerprint)
    if row.ranks and row.straggler not in [None, *(rank.rank for rank in row.ranks)]:
        yield "straggler", f"the row has no rank {row.straggler}"


def _of_fingerprint(place: str, taken: Fingerprint) -> Problems:
    count = len(taken.trainable)
    if not set(taken.trainable) <= set(range(min(len(taken.names), len(taken.sizes)))):
        yield f"{place}.trainable", "it must hold positions in names and sizes"
    for name in ("start", "gradients", "update", "loop_update"):
        if (table := getattr(taken, name)) is None:
            continue
        lines, rest = divmod(len(table), _LINE_CHARACTERS)
        if rest or (lines < len(taken.names) if name == "start" else lines not in (count, len(taken.names))):
            yield f"{place}.{name}", "it must have a line for each tensor"
    for name in ("gradient_noise", "norm_noise"):
        if taken.gradients and len(getattr(taken, name) or ()) != count:
            yield f"{place}.{name}", "it must have a figure for each trainable tensor"
    if taken.single:
        yield from _of_fingerprint(f"{place}.single", taken.single)


def _is_impossible(ratio: Speedup | None) -> bool:
    return bool(ratio and ratio.speedup is not None and ratio.speedup <= 0)


def _references(results: Results) -> Iterator[tuple[str, str]]:
    for place, row in _placed_rows(results).items():
        yield f"{place}.id", row.id
        if row.versus_baseline:
            yield f"{place}.versus_baseline.baseline", row.versus_baseline.baseline
        if row.scaling:
            yield f"{place}.scaling.one_rank", row.scaling.one_rank
    for number, mean in enumerate(results.geometric_means):
        yield from ((f"geometric_means.{number}.rows", row_id) for row_id in mean.rows or ["(none)"])
    if tuning := results.tuning:
        yield from (("tuning.baseline", row_id) for row_id in filter(None, [tuning.baseline]))
        yield from (("tuning.frontier", row_id) for row_id in tuning.frontier)
        yield from (("tuning.lost", row_id) for row_id in tuning.lost)
