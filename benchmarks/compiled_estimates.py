"""How right `estimate` is about compiled rows, against the measured steps of compiled-steps.jsonl.

python benchmarks/compiled_estimates.py [LINE...]

Run it with torch 2.11 and transformers 5.17, which the steps ran with. record_steps.py measures more. A line
with only the reserved memory is from whole_step.py. All but those marked `held_out` were in view while the
compiler's model was written. A false `yes` is a step that needed more than the smallest GPU on which its
estimate would say `yes`.
"""

import statistics
import sys

from common import Bench, Targets, model_of, recorded, table
from step_times import Judged, percent, summarize

from stepbench.simulator.compiled.accuracy import allowances


def error(estimated_bytes, measured_gb):
    return estimated_bytes / 1e9 / measured_gb - 1 if measured_gb else None


def main():
    cases, lines, false_yes, timed = recorded("compiled-steps"), [], 0, []
    memory_errors = {"held-out": [], "other": []}
    with Bench() as bench:
        for number in map(int, sys.argv[1:] or range(1, len(cases) + 1)):
            case = cases[number - 1]
            (row,) = bench.run_grid(model_of(case), "estimate", gpu=case["gpu"], **case["options"]).rows
            name = " ".join([case["model"], *(f"{key}={value}" for key, value in case["options"].items())])
            if row.status != "ok" or "estimated_as" in row.observed:
                lines.append([str(number), name, row.reason or row.observed["untimed"], "", "", ""])
                continue
            peak = error(row.memory.peak_bytes, case.get("peak_gb"))
            reserved = error(row.memory.reserved_bytes, case.get("reserved_gb"))
            known = [figure for figure in (peak, reserved) if figure is not None]
            memory_errors["held-out" if case.get("held_out") else "other"] += known
            needed = 1e9 * max(case.get("peak_gb", 0), case.get("reserved_gb", 0))
            false_yes += needed > row.memory.reserved_bytes + allowances(row.memory)[1]
            cells = ["" if figure is None else f"{figure:+.1%}" for figure in (peak, reserved)]
            if row.step_ms:
                timed.append(step := Judged(name, row, case["step_ms"]))
                cells += [f"{step.error:+.1%}{'' if step.is_held else ', outside'}", row.prediction.bound_by]
            else:
                cells += [row.observed["untimed"], ""]
            lines.append([str(number), name, *cells])
    table(["line", "step", "peak", "reserved", "time", "bound by"], lines)
    for bound in ("gpu", "launches"):
        if steps := [step for step in timed if step.row.prediction.bound_by == bound]:
            summarize(f"steps bound by {bound}", steps)
    targets = Targets()
    for kind, errors in memory_errors.items():
        median = percent(statistics.median, errors)
        targets.add(f"median error of {len(errors)} {kind} memory figures", median, "at most", 3, "%")
    targets.add("steps with a false `yes`", false_yes, "at most", 0, "")
    return targets.report()


if __name__ == "__main__":
    sys.exit(main())
