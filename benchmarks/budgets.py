"""Time against memory: the plain step, checkpointing, our budgets, and torch.compile's.

python benchmarks/budgets.py curves [CASE...] --out a.json    gpt2, bert and tinyllama on an H100, or cpu
python benchmarks/budgets.py compiled --out b.json            torch.compile's, as in h100-compiled.json
python benchmarks/budgets.py plot a.json b.json --out c.svg   needs matplotlib
python benchmarks/budgets.py depth [--device cpu]             seconds to trace and plan, by depth
python benchmarks/budgets.py oom                              on an H100, a step too large for eager
"""

import argparse
import json
import os
import statistics
import sys
from pathlib import Path

import contender
from common import Bench

CASES = {
    "gpt2": ("gpt2", {"batch": 8, "seq": 1024}),
    "bert": ("bert-base", {"batch": 32, "seq": 512}),
    "tinyllama": ("tinyllama", {"batch": 4, "seq": 2048, "precision": "bf16-true"}),
    "cpu": ("mini-llama", {"batch": 8, "seq": 512, "device": "cpu", "set": {"num_hidden_layers": 12}}),
}
WAY_TO_CHECKPOINTING = (0.25, 0.5, 0.75, 1)
COMPILE_SHARES = (1.0, 0.5, 0.2)
COMPILED_TOGETHER = (("gpt2", "bert"), ("tinyllama",))  # as many as fit
DEPTHS = (11, 22, 44)
TOO_LARGE = ("tinyllama", {"batch": 16, "seq": 2048, "precision": "bf16-mixed"}, "65GB")
BRIEF = {"warmup": 2, "steps": 2}


def measure(bench, model, flags, kind, value=None):
    if kind == "budget":
        row = bench.run_grid(model, "graph", **flags, memory_budget=value).rows[0]
    else:
        row = bench.run_grid(model, **flags, checkpointing=kind == "checkpointing", rounds=1).rows[0]
    print(model, kind, value, row.reason or row.step_ms, row.warnings, file=sys.stderr, flush=True)
    return row


def curve(bench, model, flags, rounds):
    """Each point has a process in every round."""
    rows = {(kind, None): [measure(bench, model, flags, kind)] for kind in ("plain", "checkpointing")}
    high, low = (found[0].memory.peak_bytes for found in rows.values())
    budgets = [None, *(round(high - way * (high - low)) for way in WAY_TO_CHECKPOINTING)]
    rows |= {("budget", one): [] for one in budgets}
    for done in range(rounds):
        for key, found in rows.items():
            if len(found) == done:
                found.append(measure(bench, model, flags, *key))
    return [point(*key, found) for key, found in rows.items()]


def compiled_points(remotes, rounds):
    """Timed in turn. Each gives its memory back before the next."""
    for _ in range(rounds):
        for remote in remotes.values():
            remote.ms["plain"].append(remote.ask("step_ms"))
            remote.peak = remote.ask("peak_bytes")
    for (name, share), remote in remotes.items():
        remote.stop()
        figures = {"failed": "see its traceback"} if remote.failed else spread(remote.ms["plain"])
        yield name, {"kind": "torch.compile", "value": share, "peak": remote.peak, **figures}


def compile_all():
    with Bench() as bench:
        plans = {name: contender.plan(bench, *CASES[name]) for wave in COMPILED_TOGETHER for name in wave}
    remotes = {
        (name, share): contender.Remote(name, "default", *arguments)
        for name, arguments in plans.items()
        for share in COMPILE_SHARES
    }
    for (_, share), remote in remotes.items():
        remote.start()
        remote.send("limit_activations", share)
    for remote in remotes.values():
        remote.receive()
    for wave in COMPILED_TOGETHER:
        contender.measure([remote for remote in remotes.values() if remote.name in wave], "plain", rounds=0)
    return remotes


def spread(times):
    return {"ms": statistics.median(times), "range_ms": [min(times), max(times)]}


def point(kind, value, rows):
    if failed := [row for row in rows if not row.step_ms]:
        return {"kind": kind, "value": value, "failed": failed[0].reason or failed[0].warnings[-1]}
    times, graphs = [row.step_ms.median for row in rows], [row for row in rows if row.graph]
    errors = [row.graph.peak_bytes / row.memory.peak_bytes - 1 for row in graphs]
    return {
        "kind": kind,
        "value": value,
        **spread(times),
        "peak": max(row.memory.peak_bytes for row in rows),
        "error": max(errors, key=abs, default=None),
        "planning_s": max((row.graph.planning_s for row in graphs), default=None),
        "offloaded": max((row.graph.offloaded_bytes for row in graphs), default=None),
    }


def report(name, points):
    print(
        f"\n{name}\n\n| step | peak MB | predicted is off by | ms | range | planned in s |\n"
        + "|---" * 6
        + "|"
    )
    for one in points:
        label = f"{one['kind']} {one['value'] or ''}"
        if "failed" in one:
            print(f"| {label} | {one['failed']} |")
            continue
        ours = one["kind"] == "budget"
        cells = [
            label,
            f"{one['peak'] / 1e6:.1f}",
            f"{one['error']:+.2%}" if ours else "",
            f"{one['ms']:.1f}",
        ]
        cells += ["{:.1f} to {:.1f}".format(*one["range_ms"]), f"{one['planning_s']:.1f}" if ours else ""]
        print("| " + " | ".join(cells) + " |")
    return not any("failed" in one for one in points)


def meets_targets(points):
    plain, checkpointing, unbudgeted, *budgeted = points
    halfway = budgeted[WAY_TO_CHECKPOINTING.index(0.5)]
    share = (halfway["ms"] - unbudgeted["ms"]) / (checkpointing["ms"] - plain["ms"])
    gain = checkpointing["ms"] / budgeted[-1]["ms"]
    targets = {
        "the predicted peak is within 2%": all(abs(one["error"]) <= 0.02 for one in (unbudgeted, *budgeted)),
        "no peak exceeds its budget": all(one["peak"] <= one["value"] for one in budgeted),
        f"halfway, it adds {share:.0%} of what checkpointing does (25%)": share <= 0.25,
        f"at checkpointing's peak, it is {gain:.2f}× as fast": gain > 1,
        "it is planned within 60 s": all(one["planning_s"] < 60 for one in budgeted),
    }
    for text, met in targets.items():
        print(text + " MISSED" * (not met), flush=True)
    return all(targets.values())


def title(name):
    model, flags = CASES[name]
    return f"{model} {flags['batch']}×{flags['seq']}"


def curves(args):
    found, met = {}, True
    with Bench() as bench:
        for name in args.names or list(CASES)[:3]:
            points = found[title(name)] = curve(bench, *CASES[name], args.rounds)
            met &= report(title(name), points) and meets_targets(points)
            args.out.write_text(json.dumps(found, indent=1))
    return met


def compiled(args):
    found = {}
    for name, one in compiled_points(compile_all(), args.rounds):
        found.setdefault(title(name), []).append(one)
    args.out.write_text(json.dumps(found, indent=1))
    ran = [report(name, points) for name, points in found.items()]
    return all(ran)


def plot(args):
    import matplotlib.pyplot as plt

    found = {}
    for source in args.names:
        for name, points in json.loads(Path(source).read_text()).items():
            found.setdefault(name, []).extend(points)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "stepbench"})
    figure, panels = plt.subplots(1, len(found), figsize=(2 + 4 * len(found), 4), squeeze=False)
    styles = {
        "plain": ("ks", "plain"),
        "checkpointing": ("C3D", "checkpointing"),
        "budget": ("C0o-", "--compile fx, by --memory-budget"),
        "torch.compile": ("C1^--", "torch.compile, by activation_memory_budget"),
    }
    for panel, (name, points) in zip(panels[0], found.items(), strict=True):
        for kind, (style, label) in styles.items():
            own = [one for one in points if one["kind"] == kind and "failed" not in one]
            if not own:
                continue
            peaks = [one["peak"] / 1e9 for one in own]
            (line,) = panel.plot(peaks, [one["ms"] for one in own], style, label=label)
            panel.vlines(peaks, *([one["range_ms"][end] for one in own] for end in (0, 1)), line.get_color())
        panel.margins(0.2)
        panel.set(title=name, xlabel="peak GB", ylabel="step ms", xlim=0, ylim=0)
    panels[0][0].legend(loc="lower left", frameon=False, fontsize="small")
    figure.tight_layout()
    figure.savefig(args.out, metadata={"Date": None, "Creator": None})
    return True


def depth(args):
    """tinyllama's layers, at its width on a GPU. The three depths are planned at once."""
    model, flags = CASES["cpu" if args.device == "cpu" else "tinyllama"]
    with Bench() as bench:
        plans = {n: contender.plan(bench, model, {**flags, "set": {"num_hidden_layers": n}}) for n in DEPTHS}
    remotes = [contender.Remote(layers, "fx", *arguments) for layers, arguments in plans.items()]
    for remote in remotes:
        remote.start()
        remote.send("planning_s")
    seconds = [remote.receive() for remote in remotes]
    for remote, taken in zip(remotes, seconds, strict=True):
        remote.stop()
        print(f"{remote.name} layers: {taken:.1f} s")
    return seconds[1] < 60 and seconds[2] < 2.5 * seconds[1]


def oom(args):
    model, flags, budget = TOO_LARGE
    with Bench() as bench:
        eager, fitted = (
            bench.run_grid(model, **flags, **BRIEF, rounds=1, **more).rows[0]
            for more in ({}, {"compile": "fx", "memory_budget": budget})
        )
    print(f"eager: {eager.status}. With {budget}: {fitted.reason or fitted.step_ms}, {fitted.memory}")
    return (eager.status, fitted.status, fitted.failed_check) == ("oom", "ok", False)


def main():
    parts = {part.__name__: part for part in (curves, compiled, plot, depth, oom)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device")
    parser.add_argument("--out", type=Path, default=Path(os.devnull))
    args = parser.parse_args()
    return not parts[args.part](args)


if __name__ == "__main__":
    sys.exit(main())
