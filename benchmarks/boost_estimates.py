"""How right `estimate` is about compiled and boosted scripts, and about `--compile step` on ragged batches.

python benchmarks/boost_estimates.py [NAME...]

It needs no GPU. Run it with torch 2.11 and transformers 5.17. The measured figures are those that boost.py
and ragged.py gave on the H200. Their memory is what the timed updates reserved after the cache
was emptied, so a script's is compared with `observed.steady_memory`. A false `yes` is a run that reserved
more than that and the room that a `yes` leaves.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from boost import SCRIPTS, WORKLOADS
from common import Bench, Targets, table
from scripts import finetunes
from step_times import Judged, percent

from stepbench.simulator.compiled.accuracy import allowances

COMPILED, GRAPHS, BOOST, RAGGED = "compiled", "reduce-overhead", "boost", "ragged"
MEASURED = [  # the workload, its way, ms an update, and reserved GB
    ("gpt", COMPILED, 106, 8.2),
    ("dit", COMPILED, 56.3, 3.7),
    ("vit", COMPILED, 35.2, 4.1),
    ("bert-cls", GRAPHS, 25.6, 3.3),
    ("trl", COMPILED, 423, 4.6),
    ("gpt", BOOST, 69.6, 8.3),
    ("dit", BOOST, 14.4, 4.5),
    ("vit", BOOST, 20.7, 4.1),
    ("bert-cls", BOOST, 16.6, 3.5),
    ("1b-lora", BOOST, 67.4, 7.7),
    ("qwen-full", BOOST, 72.3, 16.6),
    ("8b-lora", BOOST, 188, 27.8),
    ("8b-qlora", BOOST, 335, 8.38),
    ("trl", BOOST, 291, 5.2),
    # No flags give a built model what ragged.py has for LoRA: bf16 weights under autocast.
    # Its times are left out, since its batches stay on the CPU and a built model's are on the GPU.
    ("qwen-full", RAGGED, None, 16.5),
    ("bert-cls", RAGGED, None, 3.0),
]


def estimate_script(bench, name, way):
    workload = WORKLOADS[name]
    command = f"{SCRIPTS / workload.script} --untimed {workload.untimed} --updates {workload.updates}"
    if way == BOOST:
        return bench.run_grid(command, "estimate", gpu="h200", compile="step").rows[0]
    return bench.run_grid(f"{command} --peer {way}", "estimate", gpu="h200").rows[0]


def estimate_model(bench, name):
    """Estimate the built step that is nearest to ragged.py's. All its tokens have labels."""
    workload = finetunes.WORKLOADS[name]
    options = {"batch": workload.batch, "accumulate": workload.accumulate, "clip": finetunes.CLIP}
    options |= {"seq": workload.longest, "lengths": f"lognormal:{workload.median}", "compile": "step"}
    config = dict(workload.config)
    if workload.classifies:
        config["architectures"] = ["BertForSequenceClassification"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return bench.run_grid(folder, "estimate", gpu="h200", **options).rows[0]


def main():
    lines, memory_errors, timed, false_yes = [], [], [], 0
    with Bench() as bench:
        for name, way, ms, gb in MEASURED:
            if sys.argv[1:] and not {name, way, f"{name}:{way}"} & set(sys.argv[1:]):
                continue
            row = estimate_model(bench, name) if way == RAGGED else estimate_script(bench, name, way)
            memory, time = "", row.reason or row.observed.get("untimed")
            if row.status == "ok" and "estimated_as" not in row.observed:
                reserved = row.observed.get("steady_memory", {}).get(
                    "reserved_bytes", row.memory.reserved_bytes
                )
                memory_errors.append(reserved / 1e9 / gb - 1)
                memory = f"{reserved / 1e9:.1f} ({memory_errors[-1]:+.1%})"
                false_yes += gb * 1e9 > reserved + allowances(row.memory)[1]
            if ms and (step_ms := row.step_ms):
                timed.append(step := Judged(name, row, ms))
                time = (
                    f"{step_ms.median:.1f} ({step.error:+.1%}), from {step_ms.low:.1f} to {step_ms.high:.1f}"
                )
            lines.append([name, way, str(gb), memory, str(ms or ""), time or ""])
            print(*lines[-1], sep="  ", file=sys.stderr)
    table(["workload", "way", "reserved GB", "estimate", "ms", "estimate"], lines)
    if errors := [step.error for step in timed]:
        median, worst = percent(statistics.median, errors), percent(max, errors)
        print(f"\n{len(timed)} times: median error {median:.1f}%, worst {worst:.1f}%.")
        print(f"The interval holds {sum(step.is_held for step in timed)}.")
    targets, median = Targets(), percent(statistics.median, memory_errors)
    targets.add(f"median error of {len(memory_errors)} memory figures", median, "at most", 3, "%")
    targets.add("runs with a false `yes`", false_yes, "at most", 0, "")
    return targets.report()


if __name__ == "__main__":
    sys.exit(main())
