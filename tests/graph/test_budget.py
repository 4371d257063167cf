"""The analysis, and plans for a budget."""

import copy
import dataclasses
import functools
import gc
import itertools
import re
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from traced import SMALLEST, TracedPair, measured_peak, smallest_budget
from training import PlainStep, adamw, build, mlp, points, squares, text

import stepbench
from stepbench.graph import operators
from stepbench.graph.plan import costs, offload, planner
from stepbench.graph.plan.verify import are_equivalent
from stepbench.graph.program import Storage, Value
from stepbench.meters import bandwidth


def test_tensors_are_accounted_by_storage():
    model = nn.Sequential(nn.Linear(6, 64), nn.ReLU(inplace=True), nn.Unflatten(1, (8, 8)), nn.Linear(8, 2))
    optimizer, batch = adamw(model), points(0, "cpu", 100)
    graph = stepbench.trace_step(model, optimizer, batch, loss_fn=squares)
    found, weights = graph.analysis, 4 * sum(weight.numel() for weight in model.parameters())

    def total(kind):
        return sum(one.size_bytes for one in found.tensors if one.kind == kind)

    assert (total("parameter"), total("gradient"), total("batch")) == (weights, weights, batch.nbytes)
    assert total("optimizer_state") == 2 * weights + 4 * 4 + 8  # and four counters, and the rate
    hidden, output = (one for one in found.tensors if one.kind == "activation" and one.size_bytes > 4)
    assert (hidden.size_bytes, hidden.module, output.size_bytes) == (100 * 64 * 4, "0", 100 * 8 * 2 * 4)
    last, first = found.nodes[hidden.last_forward_use], found.nodes[hidden.first_backward_use]
    assert (last.operator, last.module, last.phase) == ("aten.addmm.default", "3", "forward")
    assert (first.operator, first.module, first.phase) == ("aten.mm.default", "3", "backward")
    between = found.nodes[hidden.last_forward_use + 1 : hidden.first_backward_use]
    assert hidden.idle_ms == pytest.approx(sum(node.time_ms for node in between), abs=1e-4)
    assert hidden.idle_ms > output.idle_ms
    assert [phase for phase, _ in itertools.groupby(node.phase for node in found.nodes)] == [
        "forward",
        "backward",
        "optimizer",
    ]
    assert found.peak_bytes == max(found.timeline) == sum(found.at_peak.values())
    assert found.peak_bytes == pytest.approx(measured_peak(graph, batch, model, optimizer), rel=0.001)
    assert {node.name for node in found.nodes} <= {node.name for node in graph.module.graph.nodes}


@pytest.mark.slow
def test_budgets_are_met_and_tighter_ones_recompute_more():
    model, batch = build("gpt2", "cpu", n_layer=4, resid_pdrop=0.1), text(0, "cpu", batch=4, length=64)
    plain = stepbench.trace_step(model, adamw(model), batch).analysis.peak_bytes
    floor, counts = smallest_budget(model, adamw(model), batch), []
    assert floor < 0.5 * plain
    for budget in (plain, (plain + floor) // 2, floor):
        optimizer = adamw(model)
        graph = stepbench.trace_step(model, optimizer, batch, memory_budget=budget)
        peak, found = measured_peak(graph, batch, model, optimizer), graph.analysis
        assert 0.95 * budget < peak <= found.peak_bytes <= budget
        assert found.peak_bytes == pytest.approx(peak, rel=0.001)
        assert found.plain_peak_bytes == plain
        counts.append(sum(node.role == "recompute" for node in found.nodes))
    assert 0 == counts[0] < counts[1] < counts[2]


def test_a_refusal_names_the_smallest_budget():
    model, batch = mlp("cpu", *(nn.Tanh() for _ in range(6))), points(0, "cpu", 5000)
    floor = smallest_budget(model, adamw(model), batch, loss_fn=squares)
    with pytest.raises(stepbench.BudgetError, match=f"smallest that can is {floor} bytes") as refusal:
        stepbench.trace_step(model, adamw(model), batch, loss_fn=squares, memory_budget=floor - 1)
    short = re.search(r"\((.*?)\)", str(refusal.value))[1]
    graph = stepbench.trace_step(model, adamw(model), batch, loss_fn=squares, memory_budget=short)
    assert graph.analysis.peak_bytes <= graph.analysis.budget_bytes < 1.01 * floor


def test_a_second_try_within_the_handler_meets_the_smallest_budget(device):
    model, batch = mlp(device, *(nn.Tanh() for _ in range(6))), points(0, device, 50_000)
    try:
        stepbench.trace_step(model, adamw(model), batch, loss_fn=squares, memory_budget="1B")
    except stepbench.BudgetError as error:
        budget = error.smallest_bytes
        graph = stepbench.trace_step(model, adamw(model), batch, loss_fn=squares, memory_budget=budget)
    for _ in range(3):
        graph(batch)
    assert graph.analysis.peak_bytes <= budget
    assert device.type == "cpu" or torch.cuda.max_memory_allocated() <= budget


def test_the_state_that_a_checkpoint_replaces_is_freed():
    model, batch = mlp("cpu"), points(0, "cpu")
    optimizer = adamw(model)
    PlainStep(model, optimizer, squares)(batch)
    graph = stepbench.trace_step(model, optimizer, batch, loss_fn=squares)
    old = weakref.ref(optimizer.state[model[0].weight]["exp_avg"])
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    graph(batch)
    gc.collect()
    assert old() is None


def test_what_is_cheap_is_recomputed_first(monkeypatch):
    def seconds(operands, op):
        return 1e-3 if op.func.overloadpacket in (torch.ops.aten.addmm, torch.ops.aten.mm) else 1e-5

    monkeypatch.setattr(costs, "_cpu_seconds", seconds)
    model = nn.Sequential(*(part for _ in range(8) for part in (nn.Linear(6, 6), nn.GELU())))
    batch = points(0, "cpu", 10_000)
    plain = stepbench.trace_step(model, adamw(model), batch, loss_fn=squares).analysis.peak_bytes
    graph = stepbench.trace_step(
        model, adamw(model), batch, loss_fn=squares, memory_budget=plain - 3 * batch.nbytes
    )
    again = [node.operator for node in graph.analysis.nodes if node.role == "recompute"]
    assert again == ["aten.gelu.default"] * 3


@pytest.mark.parametrize("clip", [None, 1.0])
def test_gradients_are_freed_early_unless_they_are_clipped(clip):
    model = nn.Sequential(nn.Linear(6, 200), *(nn.Linear(200, 200) for _ in range(8)))
    batch, weights = points(0, "cpu"), 4 * sum(weight.numel() for weight in model.parameters())
    pair = TracedPair(model, batch, memory_budget=SMALLEST, loss_fn=squares, max_grad_norm=clip)
    pair.train(points(seed, "cpu") for seed in range(3))
    assert pair.ours.analysis.early_update == (clip is None)
    share = measured_peak(pair.ours, batch, model, pair.optimizers[0]) / weights
    assert 4 < share < 4.2 if clip else 3 < share < 3.2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("device", "classes"),  # CUDA has a kernel for each
    [
        ("cpu", 5003),
        *(pytest.param("cuda", classes, marks=pytest.mark.gpu) for classes in (500, 5003, 50257)),
    ],
    indirect=["device"],
)
def test_the_loss_takes_two_copies_of_the_logits(device, classes, dtype, monkeypatch):
    # On some CPUs, oneDNN's bf16 product takes so much scratch memory that the peak is not in the loss.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)

    def loss_fn(model, x):
        return nn.functional.cross_entropy(model(x), x.argmax(1))

    torch.manual_seed(0)
    model, batch = nn.Linear(6, classes).to(device, dtype), points(0, device, 200).to(dtype)
    fused = functools.partial(adamw, fused=True)  # in 16 bits, the loop rounds in other places
    pair = TracedPair(model, batch, fused, SMALLEST, loss_fn=loss_fn)
    pair.train([batch] * 2)
    found = pair.ours.analysis
    assert found.plain_peak_bytes - found.peak_bytes == pytest.approx(200 * classes * dtype.itemsize, rel=0.1)


@pytest.mark.slow
def test_the_wide_copy_of_a_narrow_log_softmax_takes_its_own_gradient(device):
    def loss_fn(model, x):  # as CUDA's autocast takes cross-entropy apart
        return nn.functional.nll_loss(model(x).log_softmax(1).float(), x.argmax(1), ignore_index=2)

    torch.manual_seed(0)
    model, batch = nn.Linear(6, 5003).to(device, torch.bfloat16), points(0, device, 400).bfloat16()
    pair = TracedPair(model, batch, functools.partial(adamw, fused=True), SMALLEST, loss_fn=loss_fn)
    pair.train([batch] * 2)
    assert "nll_loss_backward.grad_input" in pair.ours.code
    assert pair.ours.analysis.plain_peak_bytes - pair.ours.analysis.peak_bytes > 0.9 * 400 * 5003 * 2


def test_nothing_is_offloaded_that_is_quicker_to_recompute(monkeypatch):
    monkeypatch.setattr(bandwidth, "host_bytes_per_s", lambda device: 1e15)
    monkeypatch.setattr(offload, "SMALLEST", 1000)
    model = nn.Sequential(*(part for _ in range(8) for part in (nn.Linear(6, 6), nn.GELU())))
    batch, offloaded = points(0, "cpu", 100_000), []
    plain = stepbench.trace_step(model, adamw(model), batch, loss_fn=squares).analysis.peak_bytes
    for seconds in (1e-7, 1e-3):
        monkeypatch.setattr(costs, "_cpu_seconds", lambda *_, seconds=seconds: seconds)
        budget = plain - 2 * batch.nbytes
        graph = stepbench.trace_step(model, adamw(model), batch, loss_fn=squares, memory_budget=budget)
        offloaded.append(graph.analysis.offloaded_bytes)
    assert offloaded[0] == 0 < offloaded[1]


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_with_the_batch_first_meets_its_smallest_budget(layer):
    def loss_fn(model, x):
        return model[2](model[1](model[0](x))[0]).square().mean()

    model = nn.ModuleList([nn.Embedding(50, 32), layer(32, 32, batch_first=True), nn.Linear(32, 50)])
    batch = torch.randint(50, (8, 8))
    pair = TracedPair(model, batch, lambda m: torch.optim.SGD(m.parameters(), 0.1), SMALLEST, loss_fn=loss_fn)
    pair.train([batch] * 2)
    assert layer is nn.GRU or ("require_strides" in pair.ours.code and pair.ours.analysis.early_update)


def test_a_workspace_that_the_fake_kernel_leaves_out_is_counted():
    model, batch = nn.LSTM(16, 32, 2), torch.randn(64, 16, 16)
    options = {"loss_fn": lambda model, x: model(x)[0].square().mean()}
    pair = TracedPair(model, batch, memory_budget=SMALLEST, **options).train([batch] * 2)
    peak = measured_peak(pair.ours, batch, model, pair.optimizers[0])
    assert 0.98 * peak < pair.ours.analysis.peak_bytes
    assert peak <= pair.ours.analysis.budget_bytes


def test_a_step_too_large_to_run_can_be_traced():
    def loss_fn(model, x):
        return (model(x).sum(1)[:, None] * x.sum(1)).square().mean()  # 4 TB

    model = mlp("cpu")
    graph = stepbench.trace_step(model, adamw(model), points(0, "cpu", 10**6), loss_fn=loss_fn)
    assert '"f32[1000000, 1000000]"' in graph.code
    compile(graph.code, "graph.py", "exec")
    assert graph.analysis.peak_bytes > 8e12
    assert {node.time_ms is None for node in graph.analysis.nodes} == {True, False}


def test_offloading_takes_the_place_of_recomputing(device, monkeypatch):
    monkeypatch.setattr(planner, "_OFFLOAD_S_PER_BYTE", 0)  # or recomputing the first layer is cheaper
    if device.type == "cpu":  # a CPU has no host beside it, so pretend one
        monkeypatch.setattr(bandwidth, "host_bytes_per_s", lambda device: 1e12)
        monkeypatch.setattr(offload, "SMALLEST", 1000)
    width, rows = (64, 512) if device.type == "cpu" else (2048, 16384)
    torch.manual_seed(0)
    layers = (part for _ in range(8) for part in (nn.Linear(width, width), nn.ReLU(inplace=True)))
    model, batch = nn.Sequential(nn.Linear(6, width), *layers).to(device), points(0, device, rows)

    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    probe = TracedPair(model, batch, sgd, loss_fn=squares, max_grad_norm=10.0)
    budget = int(probe.ours.analysis.peak_bytes - (2 if device.type == "cpu" else 0.5) * width * rows * 4)
    del probe
    pair = TracedPair(model, batch, sgd, budget, loss_fn=squares, max_grad_norm=10.0)
    pair.train(points(seed, device, rows) for seed in range(4))
    assert pair.ours.analysis.offloaded_bytes > 0
    assert "recompute" not in pair.roles()
    if device.type == "cpu":
        assert measured_peak(pair.ours, batch, model, pair.optimizers[0]) <= budget


def _without(func):
    return lambda ops: [op for op in ops if op.func is not func]


def _updating_first(ops):
    last = next(op for op in reversed(ops) if op.role == "update")
    return [last, *(op for op in ops if op is not last)]


def _counting_twice(ops):
    first = next(op for op in ops if op.statistics)
    spare = tuple(Value(value.example, Storage(0)) for value in first.outputs)
    return [*ops, dataclasses.replace(first, outputs=spare)]


@pytest.mark.parametrize("spoil", [_without(operators.set_random_state), _updating_first, _counting_twice])
def test_the_check_of_a_rewrite_can_fail(spoil):
    model = mlp("cpu", *(p for _ in range(3) for p in (nn.BatchNorm1d(10), nn.Dropout(0.5), nn.Tanh())))
    graph = TracedPair(model, points(0, "cpu", 5000), memory_budget=SMALLEST, loss_fn=squares).ours
    program = graph._runner.plan.program
    assert are_equivalent(program, program.with_ops(list(program.ops)))
    assert not are_equivalent(program, program.with_ops(spoil(program.ops)))


def read_then_write(net, x, old):
    y = x + 1
    before = (y + 2).sin()
    return before + y.mul_(3).cos()


def with_a_buffer(net, x, old):
    y = (x + net.mean).sin()
    net.mean.add_(x.detach().mean(0))
    return y


STEPS = {
    "linear": lambda net, x, old: net.layers[len(old) % 3](x),
    "norm": lambda net, x, old: net.norm(x),
    "dropout": lambda net, x, old: nn.functional.dropout(x, 0.3),
    "noise": lambda net, x, old: x + torch.randn_like(x),
    "gate": lambda net, x, old: x * old[len(old) // 2].sigmoid(),
    "in place": lambda net, x, old: (x + old[0]).relu_(),
    "through a view": lambda net, x, old: (x + 1)[:, ::2].mul_(2)._base,
    "read, then write": read_then_write,
    "buffer": with_a_buffer,
    "halves": lambda net, x, old: torch.cat([half.tanh() for half in x.t().chunk(2)][::-1]).t(),
    "softmax": lambda net, x, old: x.softmax(1) * x.max(1, keepdim=True).values,
}


class Net(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.layers, self.norm = nn.ModuleList(nn.Linear(6, 6) for _ in range(3)), nn.BatchNorm1d(6)
        self.register_buffer("mean", torch.zeros(6))
        self.steps = steps

    def forward(self, x):
        old = [self.layers[0](x)]
        for name in self.steps:
            old.append(STEPS[name](self, old[-1], old))
        return old[-1].tanh()


@pytest.mark.slow
@settings(max_examples=20)
@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=4, max_size=14))
def test_any_network_trains_the_same_within_its_smallest_budget(steps):
    torch.manual_seed(0)
    batch = points(0, "cpu", 2000)

    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    pair = TracedPair(Net(steps), batch, sgd, SMALLEST, loss_fn=squares)
    pair.train(points(seed, "cpu", 2000) for seed in range(3))
    assert (
        measured_peak(pair.ours, batch, pair.models[0], pair.optimizers[0]) <= pair.ours.analysis.budget_bytes
    )
