"""`stepbench profile` and `run --trace`, through real workers."""

import collections
import gzip
import itertools
import json
import pickle
import shlex
from pathlib import Path

import pytest
from helpers import make_request, rendered

import stepbench
from stepbench.cli.main import _parse
from stepbench.commands.profile.analysis.work import typical_step
from stepbench.commands.profile.study import ProfileStudy
from stepbench.study.progress import Listener

PHASES = ["forward", "backward", "optimizer"]
BOUNDS = {"launch-bound", "bandwidth-bound", "compute-bound"}
PLANTED = Path(__file__).with_name("planted.py")


@pytest.fixture(scope="session")
def profile(launcher):
    def profile_one(model, **options):
        model = f"{PLANTED}{model}" if model.startswith(":") else model
        request = make_request([model], {"device": "cpu", "warmup": 2, "steps": 5, **options}, "profile")
        results = ProfileStudy(request, Listener()).run(launcher)
        (row,) = results.rows
        assert row.status == "ok", (row.reason, row.log)
        wide = [line for line in rendered(results).splitlines() if len(line) > 80]
        assert all(line.startswith("  stepbench run ") for line in wide)
        for found in row.profile.diagnoses:
            remedy(row, found.rule)
        return row

    return profile_one


def rules(row):
    return {found.rule for found in row.profile.diagnoses}


def remedy(row, rule):
    """The axes of its command, as the command line reads them."""
    (command,) = (found.command for found in row.profile.diagnoses if found.rule == rule)
    options = vars(_parse(shlex.split(command)[1:])[1])
    assert options["models"] == [row.model]
    return make_request(options.pop("models"), options).axes


def named_ranges(events, category="user_annotation"):
    found = (one for one in events if one.get("cat") == category and one["name"] in PHASES)
    return sorted(found, key=lambda one: one["ts"])


@pytest.mark.slow
def test_time_is_given_to_kinds_operators_and_modules(profile, tmp_path):
    trace, out = tmp_path / "t.json", tmp_path / "p.json"
    trace.write_text("earlier")
    row = profile("mini-llama", batch=2, seq=64, trace=trace, out=out)
    found = stepbench.load(out).rows[0].profile
    assert (tmp_path / "t.json.1.bak").read_text() == "earlier"
    for parts in (found.by_kind.values(), found.by_phase.values(), [one.ms for one in found.kernels]):
        assert sum(parts) == pytest.approx(found.kernel_ms)
    assert found.kernel_ms < found.profiled_step_ms and found.idle_share is None
    assert {"matrix product", "attention", "normalisation", "elementwise", "optimizer"} < set(found.by_kind)
    (products,) = (one for one in found.kernels if one.name == "aten::mm")
    assert (products.calls, products.kind) == (3 * (2 * 7 + 1), "matrix product")
    modules = {one.name: one for one in found.modules}
    assert modules["model.layers.*.mlp.up_proj"].backward_ms > 0 == modules["model.rotary_emb"].backward_ms
    assert sum(one.backward_ms for one in found.modules) == pytest.approx(found.by_phase["backward"])
    assert rules(row) <= BOUNDS  # and so each other rule has its healthy case

    ranges = named_ranges(json.loads(trace.read_text())["traceEvents"])
    assert [one["name"] for one in ranges] == PHASES * 3
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(ranges))


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_backward_matmul_goes_to_its_own_module(profile, tmp_path, reentrant):
    row = profile(":checkpointed", set={"reentrant": reentrant}, accumulate=2, trace=tmp_path / "t.json.gz")
    steps = typical_step(
        json.loads(gzip.decompress(Path(row.trace).read_bytes()))["traceEvents"], on_gpu=False
    )
    backward = [one for one in steps.work if one.phase == "backward"]
    sizes = collections.defaultdict(set)
    for one in backward:
        if one.name == "aten::mm":
            sizes[one.source.module] |= {one.matmul.m, one.matmul.n, one.matmul.k}
    blocks = {f"blocks.{at} (Linear)": {64, 256} for at in range(2)}
    assert sizes == {"stem (Linear)": {8, 64, 256}, "say _hi__ (Linear)": {64, 256, 2048}, **blocks}
    added = {one.source.module for one in backward if one.name == "aten::add_"}
    assert added == set(sizes)
    assert "blocks.* (Linear)" in [one.name for one in row.profile.modules]


@pytest.mark.parametrize(
    ("model", "options", "bound"),
    [
        (":products", {"set": {"width": 8, "rows": 2, "depth": 40}}, "launch-bound"),
        (":sleeping", {}, "host-bound"),
        (":products", {}, "compute-bound"),
        (":disturbed", {"warmup": 1, "steps": 1, "phases": "forward+backward"}, "compute-bound"),
        (":activations", {}, "bandwidth-bound"),
        (":products", {"set": {"width": 1024, "rows": 1}, "phases": "forward+backward"}, "bandwidth-bound"),
    ],
)
def test_what_limits_the_step(profile, model, options, bound):
    assert rules(profile(model, **options)) == {bound}


def test_what_only_looks_like_a_fault(profile):
    row = profile(":harmless")
    assert rules(row) <= BOUNDS and not row.profile.synchronisations
    assert {one.kind for one in row.profile.kernels if one.name == "aten::gelu"} == {"elementwise"}
    assert "loss_fn.head" in [one.name for one in row.profile.modules]


def test_a_failed_profile_leaves_an_earlier_trace_alone(profile, tmp_path):
    (tmp_path / "t.json").write_text("earlier")
    with pytest.raises(AssertionError, match="negative"):
        profile(":products", set={"rows": -1}, trace=tmp_path / "t.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.slow
def test_an_unfused_optimizer_and_eager_attention(profile):
    row = profile("mini-llama", batch=1, seq=8, optimizer_impl="loop", attention="eager")
    assert remedy(row, "unfused optimizer")["optimizer_impl"] == ["loop", "fused"]
    assert remedy(row, "math attention")["attention"] == ["eager", "sdpa"]
    assert remedy(row, "math attention")["seq"] == [8]


def test_math_attention(profile):
    row = profile("mini-llama", batch=1, seq=32, attention="sdpa:math")
    assert remedy(row, "math attention")["attention"] == ["sdpa:math", "sdpa"]
    assert {one.kind for one in row.profile.kernels if "softmax_backward" in one.name} >= {"attention"}
    assert "math attention" in rules(profile(":own_attention"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_reads_are_found_with_their_lines(profile, device):
    lines = {"item": "loss.item()", "branch": "loss < 0", "mask": "x[x > 0]", "list": "loss.tolist()"}
    for how, code in (lines if device == "cpu" else {"item": lines["item"], "wait": "synchronize"}).items():
        row = profile(":reading", set={"how": how}, device=device)
        (wait,) = row.profile.synchronisations
        assert code in PLANTED.read_text().splitlines()[int(wait.line.rpartition("planted.py:")[2]) - 1]
        assert wait.calls == 1 and remedy(row, "synchronisation")["set"] == [{"how": how}]


@pytest.mark.parametrize("breaks", [False, True])
def test_graph_breaks_in_a_compiled_step(profile, tmp_path, breaks):
    row = profile(":compiled", set={"breaks": breaks}, trace=tmp_path / "t.json")
    assert ("graph breaks" in rules(row)) == breaks
    assert [
        one["name"] for one in named_ranges(json.loads(Path(row.trace).read_text())["traceEvents"])
    ] == PHASES * 3


def test_run_traces_each_row(run, tmp_path):
    options = {"set": {"how": "no"}, "compile": "off,fx", "accumulate": 2, "trace": tmp_path / "traces"}
    for row in run(f"{PLANTED}:reading", **options).rows:
        events = json.loads(Path(row.trace).read_text())["traceEvents"]
        assert [one["name"] for one in named_ranges(events)] == (PHASES[:2] * 2 + PHASES[2:]) * 3
        assert not any("end_of" in one["name"] for one in events)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": "1,2"}, "one value for --batch"),
        ({"trace": "missing/t.json"}, "--trace .* does not exist"),
        ({"trace": "same.json", "out": "same.json"}, "a file of their own"),
        ({"memory_snapshot": "m.pickle"}, "needs a GPU"),
    ],
)
def test_bad_requests(profile, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(stepbench.UsageError, match=message):
        profile("mini-llama", **options)


@pytest.mark.gpu
def test_a_small_gpt2_is_launch_bound_until_it_is_captured(profile, tmp_path):
    shape = {"batch": 1, "seq": 128, "device": "cuda"}
    row = profile("gpt2", **shape, trace=tmp_path / "t.json", memory_snapshot=tmp_path / "m.pickle")
    assert remedy(row, "launch-bound")["compile"] == ["off", "cudagraph", "step"]
    modules = {one.name: one for one in row.profile.modules}
    assert modules["transformer.h.*.mlp.c_fc"].backward_ms > 0
    assert sum(one.calls for one in row.profile.kernels if one.kind == "other") < 0.1 * row.kernel_launches
    on_gpu = named_ranges(json.loads(Path(row.trace).read_text())["traceEvents"], "gpu_user_annotation")
    assert {one["name"] for one in on_gpu} == set(PHASES)
    assert pickle.loads((tmp_path / "m.pickle").read_bytes())["device_traces"][0]

    captured = profile("gpt2", **shape, compile="cudagraph")
    assert captured.profile.launches < 0.1 * captured.kernel_launches
    assert captured.profile.by_kind["attention"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "classes", "faults"),
    [("fp32", 8192, {"fp32 products"}), ("bf16-mixed", 8191, {"misaligned sizes"}), ("tf32", 8192, set())],
)
def test_products_that_miss_the_tensor_cores(profile, precision, classes, faults):
    sizes = {"width": 4096, "rows": 8192, "classes": classes}
    row = profile(":products", device="cuda", precision=precision, set=sizes)
    assert rules(row) - BOUNDS == faults
    if classes == 8191:
        assert [one["classes"] for one in remedy(row, "misaligned sizes")["set"]] == [8191, 8192]


@pytest.mark.parametrize(("groups", "expected"), [(1, "compute-bound"), (64, "bandwidth-bound")])
def test_memory_limits_depthwise_convolutions(profile, groups, expected):
    assert rules(profile(":convolutions", set={"groups": groups})) & BOUNDS == {expected}
