"""The user's Python runs once a call, or has complete guards, so a graph never holds a stale value."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import itertools
import os
import random
import sys
import time
import types

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from training import Pair, PlainStep, adamw, build, detail, mlp, points, squares, text, used

import stepbench
from stepbench.compat.flags import Flags
from stepbench.fast.ops import lazy_logits
from stepbench.runtime.state import containers

pytestmark = pytest.mark.usefixtures("quick_compiler")
QUICK = ["compile"]


@dataclasses.dataclass
class Weights:
    reg: float = 0.0


def sources(tmp_path, monkeypatch):
    """Ways to read a number, each with a way to set it."""
    args, weights, table, array = Weights(), Weights(), dict.fromkeys(range(200_000), 0.0), np.zeros(200_000)
    on_cpu, variable, file = torch.zeros(()), contextvars.ContextVar("reg", default=0.0), tmp_path / "reg"
    file.write_text("0")
    monkeypatch.setenv("REG", "0")
    monkeypatch.setitem(sys.modules, "my_settings", module := types.ModuleType("my_settings"))
    module.REG, name, start = 0.0, "re", [time.monotonic() + 1e6]
    deep = chain = types.SimpleNamespace(reg=0.0)
    for _ in range(9):
        chain = types.SimpleNamespace(inner=chain)

    cached = functools.cache(lambda: weights.reg)

    def imported():
        import my_settings

        return my_settings.REG

    return {
        "getattr": (lambda: getattr(args, f"{name}g"), lambda v: setattr(args, "reg", v)),
        "asdict": (lambda: sum(dataclasses.asdict(weights).values()), lambda v: setattr(weights, "reg", v)),
        "import": (imported, lambda v: setattr(module, "REG", v)),
        "long dict": (lambda: table[7], lambda v: table.update({7: v})),
        "long array": (lambda: float(array[7]), array.fill),
        "CPU tensor": (lambda: on_cpu, on_cpu.data.fill_),
        "context variable": (variable.get, variable.set),
        "environment": (lambda: float(os.environ["REG"]), lambda v: monkeypatch.setenv("REG", str(v))),
        "unset variable": (
            lambda: float(os.getenv("NEW", 0)),
            lambda v: v and monkeypatch.setenv("NEW", str(v)),
        ),
        "NumPy scalar": (lambda: args.reg, lambda v: setattr(args, "reg", np.float32(v))),
        "cached function": (cached, lambda v: setattr(weights, "reg", v)),
        "file": (lambda: float(file.read_text()), lambda v: file.write_text(str(v))),
        "clock": (lambda: 5.0 * (time.monotonic() > start[0]), lambda v: v and start.insert(0, 0)),
        "far away": (
            lambda: chain.inner.inner.inner.inner.inner.inner.inner.inner.inner.reg,
            lambda v: setattr(deep, "reg", v),
        ),
    }


SOURCES = (
    *("getattr", "asdict", "import", "long dict", "long array", "CPU tensor"),
    *("context variable", "environment", "file", "clock", "far away"),
    *("unset variable", "NumPy scalar", "cached function"),
)


class Scaled(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read = read

    def forward(self, x):
        return x * (1 + self.read())


def reader_in(place, read, device):
    """A model and a loss, with the reading in one of the places where the user's code can be."""

    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (1 - read())

    model, bound = mlp(device, *([Scaled(read)] if place == "module" else [])), Reversal.apply
    if place == "hook":
        model[0].register_forward_hook(lambda module, args, output: output * (1 + read()))
    elif place == "backward hook":
        model[2].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * (1 + read()),))
    return model, {
        "loss": lambda m, x: squares(m, x) + read() * m(x).abs().mean(),
        "backward": lambda m, x: Reversal.apply(m(x)).square().mean(),
        "bound backward": lambda m, x: bound(m(x)).square().mean(),
    }.get(place, squares)


@pytest.mark.parametrize(
    ("place", "source"),
    [
        *((place, source) for place in ("loss", "module") for source in SOURCES),
        *((place, "getattr") for place in ("hook", "backward hook", "backward", "bound backward")),
        *((place, "file") for place in ("hook", "backward")),
    ],
)
def test_a_value_that_changes_takes_effect_however_it_is_read(gpu, place, source, tmp_path, monkeypatch):
    read, put = sources(tmp_path, monkeypatch)[source]
    model, loss_fn = reader_in(place, read, gpu)
    pair = Pair(model, without=QUICK, loss_fn=loss_fn)
    for seed in range(4):
        put(5.0 * (seed >= 2))
        pair(points(seed, gpu))
    pair.assert_same_weights()
    if place in ("loss", "module", "hook") or (place, source) == ("backward", "getattr"):
        assert "graph" in pair.used, pair.ours.explain()


def test_an_annealed_weight_and_a_criterion_made_in_each_call_need_one_graph(gpu):
    schedule = Weights()

    def loss_fn(model, x):
        y, prior = model(x), torch.tensor([schedule.reg, 0, 1], device=x.device)
        return nn.MSELoss()(y, prior.expand_as(y)) + schedule.reg * y.abs().mean()

    pair = Pair(mlp(gpu), without=QUICK, loss_fn=loss_fn)
    for seed in range(8):
        schedule.reg = seed / 3
        pair(points(seed, gpu))
    pair.assert_same_weights()
    assert "1 kept" in detail(pair.ours, "graph")


def drawing(device):
    numpy, python, own = np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)
    return lambda m, x: squares(m, x) * (numpy.random() + python.random() + torch.randn((), generator=own))


def consuming(device):
    factors, extra = iter(range(1, 100)), (points(seed, device) for seed in range(50, 100))
    return lambda model, x: squares(model, x) * next(factors) + squares(model, next(extra))


def remembering(device):
    bank = collections.deque([0], maxlen=2)

    def loss(model, x):
        bank.append(model(x).detach().mean(0) + 1)
        return (model(x) - sum(bank)).square().mean()

    return loss


def mixing_from_the_third_call(device):
    calls = []

    def loss(model, x):
        calls.append(None)
        return squares(model, x * (torch.rand(()).item() if len(calls) > 2 else 1.0))

    return loss


def averaging_from_the_third_call(device):
    calls, teacher = [], mlp(device, nn.BatchNorm1d(10)).requires_grad_(False)

    def loss(model, x):
        calls.append(None)
        if len(calls) > 2:
            with torch.no_grad():
                torch._foreach_lerp_(list(teacher.parameters()), list(model.parameters()), 0.5)
        return (model(x) - teacher(x) + 1).square().mean()

    return loss


def distilling_in_inference_mode(device):
    teacher = mlp(device, nn.Tanh())

    def loss(model, x):
        with torch.inference_mode():
            target = teacher(x).softmax(-1)
        return functional.cross_entropy(model(x), target.clone())

    return loss


def freezing_for_a_while(device):
    def loss(model, x):
        model[0].requires_grad_(False)
        frozen = model(x)
        model[0].requires_grad_(True)
        return (frozen * model(x + 1)).mean()

    return loss


def rewriting_an_array(device):
    scratch = np.zeros(3, np.float32)

    def loss(model, x):
        y = model(x)
        for value in (1, 2):
            scratch[:] = value
            y = y + torch.from_numpy(scratch).to(device)
        return y.square().mean()

    return loss


def packing_sequences(device):
    lengths = itertools.cycle([[3, 2, 2, 1], [2, 2, 2, 2]])

    def loss(model, x):
        packed = nn.utils.rnn.pack_padded_sequence(model(x)[:4].T, torch.tensor(next(lengths)))
        return packed.data.square().mean() * len(packed.batch_sizes)

    return loss


def noisy(device):
    return lambda model, x: squares(model, x + torch.randn_like(x)) * torch.rand((), device=device)


def with_the_same_noise_twice(device):
    def loss(model, x):
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            first = model(x + torch.randn_like(x))
        return (first + model(x + torch.randn_like(x))).square().mean()

    return loss


def switching_modes(device):
    def loss(model, x):
        model.eval()
        with torch.no_grad():
            target = model(x)
        model.train()
        return (model(x) - target + 1).square().mean()

    return loss


def summing_in_place(device):
    def loss(model, x):
        total, parts = torch.tensor(0.0, device=device), torch.zeros(3, device=device)
        for at, column in enumerate(model(x).T):
            total += column.square().mean()
            parts[at] = column.abs().mean()
        return total + parts.sum()

    return loss


def scripted(device):
    function = torch.jit.CompilationUnit("def f(y):\n  return (y * y).mean()\n").f
    return lambda model, x: function(model(x))


def checkpointed(device):
    return lambda model, x: checkpoint(
        torch.sin, model(x), use_reentrant=False, preserve_rng_state=False
    ).sum()


def printing(device):
    def loss(model, x):
        y = model(x)
        return y.square().mean() * len(repr(y[0, 0] * 0 + 1).split(",")[0])

    return loss


def wrapping_in_a_variable(device):
    return lambda model, x: (model(x) * torch.autograd.Variable(model(x).data)).mean()


def stepping_a_cpu_tensor(device):
    weight = torch.ones(())

    def loss(model, x):
        first = model(x) + weight
        weight.add_(0.25)
        return (2 * first - weight).square().mean()

    return loss


def loading_with_workers(device):
    loader = torch.utils.data.DataLoader(points(9, "cpu"), batch_size=5, num_workers=1, shuffle=True)
    return lambda model, x: squares(model, x) + squares(model, next(iter(loader)).to(device))


def hooking_an_activation(device):
    def loss(model, x):
        y = model(x)
        y.register_hook(lambda gradient: gradient.clamp(min=0))
        return y.square().mean()

    return loss


def with_a_backward_pass_of_its_own(device):
    def loss(model, x):
        model(x).abs().mean().backward()
        return squares(model, x)

    return loss


def penalising_the_input_gradient(device):
    def loss(model, x):
        x = (x + 1).requires_grad_()
        (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return gradient.square().mean()

    return loss


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("without", [QUICK, ()], ids=["uncompiled", "compiled"])
@pytest.mark.parametrize(
    ("make_loss", "keeps_graph"),
    [
        (drawing, None),
        (consuming, True),
        (remembering, True),
        (mixing_from_the_third_call, None),
        (averaging_from_the_third_call, True),
        (distilling_in_inference_mode, True),
        (freezing_for_a_while, True),
        (rewriting_an_array, None),
        (packing_sequences, False),
        (noisy, True),
        (with_the_same_noise_twice, False),
        (switching_modes, True),
        (summing_in_place, True),
        (scripted, False),
        (printing, False),
        (wrapping_in_a_variable, True),
        (stepping_a_cpu_tensor, True),
        (loading_with_workers, None),
        (checkpointed, False),
        (hooking_an_activation, False),
        (with_a_backward_pass_of_its_own, False),
        (penalising_the_input_gradient, True),
    ],
)
def test_a_loss_has_each_of_its_effects_once_a_call(gpu, make_loss, keeps_graph, without):
    """None: it depends on the device, since a simulated GPU cannot tell the CPU's work from its own."""

    def train(make_step, **options):
        model = mlp(gpu, nn.BatchNorm1d(10))
        step = make_step(model, torch.optim.SGD(model.parameters(), 0.05), make_loss(gpu), **options)
        losses = [step(points(seed, gpu, 5 + seed // 4)) for seed in range(6)]
        return step, (losses, model.state_dict(), torch.rand(2), torch.rand(2, device=gpu))

    step, ours = train(
        lambda m, o, f, **rest: stepbench.compile_step(m, o, loss_fn=f, **rest), without=without
    )
    torch.testing.assert_close(ours, train(PlainStep)[1], rtol=1e-4, atol=1e-5)
    assert keeps_graph is None or ("graph" in used(step)) == keeps_graph, step.explain()


def test_tensors_that_python_keeps_are_its_own(gpu):
    def train(make_step, **options):
        model, kept = mlp(gpu), []
        model[0].register_forward_hook(lambda module, args, output: kept.append(output.detach()))

        def loss_fn(model, x):
            y = model(x)
            if len(kept) % 3 == 0:
                kept.append(y.detach())
            return y.square().mean(), types.SimpleNamespace(largest=y.detach().max(), calls=len(kept))

        step, extras = make_step(model, adamw(model), loss_fn=loss_fn, **options), []
        for seed in range(7):
            step(points(seed, gpu))
            extras.append(step.extras)
        return step, (kept, list(map(vars, extras)))

    step, ours = train(stepbench.compile_step, without=QUICK)
    torch.testing.assert_close(ours, train(PlainStep)[1], rtol=1e-4, atol=1e-5)
    assert "graph" in used(step) and {type(one) for one in ours[0]} == {torch.Tensor}


def test_what_the_loss_writes_into_its_batch_reaches_the_caller(gpu):
    def recurrent(model, batch):
        y = model(batch["x"]) + batch["state"] + batch["last"]
        batch["state"].copy_(y.detach().tanh())
        batch["last"] = y.detach().mean()
        return y.square().mean()

    def train(make_step, **options):
        model = mlp(gpu)
        step = make_step(model, adamw(model), loss_fn=recurrent, **options)
        batch = {"state": torch.zeros(5, 3, device=gpu), "last": torch.zeros((), device=gpu)}
        for seed in range(4):
            batch["x"] = points(seed, gpu)
            step(batch)
        return step, batch

    def plain(model, optimizer, loss_fn):
        return lambda batch: (loss_fn(model, batch).backward(), optimizer.step(), optimizer.zero_grad())

    step, ours = train(stepbench.compile_step, without=QUICK)
    torch.testing.assert_close(ours, train(plain)[1], rtol=1e-4, atol=1e-5)
    assert "graph" in used(step)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = (part[:, None] for part in self.qkv(self.norm(x)).split(16, -1))
        return x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0])


class Gpt(nn.Module):
    def __init__(self, counts, device):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.head = nn.Embedding(131, 16), nn.Linear(16, 131)
        self.blocks, self.counts, self.calls = nn.ModuleList([Block(), Block()]), counts, 0
        self.to(device).scale = torch.ones(16, device=device)

    def forward(self, ids):
        if self.counts:
            self.calls += 1
        x = self.tokens(ids) * self.scale
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def next_token(model, batch):
    return functional.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten())


@pytest.mark.slow
@pytest.mark.parametrize("counts", [False, True], ids=["guarded whole", "guarded by blocks"])
def test_a_hand_written_model_keeps_every_technique(gpu, counts):
    pair = Pair(Gpt(counts, gpu), loss_fn=next_token)
    for seed in range(4):
        for model in pair.models if seed % 2 == 0 else ():
            model.scale = torch.full((16,), 1.0 + seed, device=gpu)  # Dynamo's guards look at no address
        pair(text(seed, gpu))
    pair.assert_same_weights()
    assert {"graph", "compile", "head", "direct", "overlap", "update"} <= pair.used, pair.ours.explain()
    assert pair.models[0].calls == pair.models[1].calls


@pytest.mark.slow
def test_many_blocks_that_change_at_once_are_one_change(gpu):
    model = Gpt(True, gpu)
    model.blocks.extend(Block().to(gpu) for _ in range(5))
    pair = Pair(model, without=QUICK, loss_fn=next_token).train([text(0, gpu)])
    for block in (block for one in pair.models for block in one.blocks):
        block.norm.eps = 0.1
    assert "graph" in pair.train([text(1, gpu)]).used


@pytest.mark.parametrize("without", [[], ["graph"]])
def test_a_method_that_is_patched_after_the_first_call_is_followed(gpu, without, monkeypatch):
    pair = Pair(Gpt(False, gpu), without=without, loss_fn=next_token)
    pair(text(0, gpu))
    monkeypatch.setattr(Block, "forward", lambda self, x: x + self.out(self.norm(x)))
    assert "compile" in pair.train([text(1, gpu)]).used


def test_a_branch_that_only_eager_takes_is_run(gpu):
    calls = []

    class Logging(nn.Linear):
        def forward(self, x):
            if not torch.compiler.is_compiling():
                calls.append(None)
            return super().forward(x)

    step = stepbench.compile_step(
        model := Logging(6, 3).to(gpu), adamw(model), loss_fn=squares, without=QUICK
    )
    for seed in range(3):
        step(points(seed, gpu))
    assert len(calls) == 3


@pytest.mark.slow
@pytest.mark.parametrize("what", ["method", "function", "registry", "config", "hook on all"])
def test_a_library_model_follows_what_is_patched_after_its_capture(gpu, what, monkeypatch):
    llama, pair = transformers.models.llama.modeling_llama, Pair(build("llama", gpu, initializer_range=0.3))
    pair(text(0, gpu))
    with contextlib.ExitStack() as stack:
        if what == "method":
            monkeypatch.setattr(llama.LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x)))
        elif what == "function":
            monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
        elif what == "registry":
            sdpa = (registry := transformers.AttentionInterface._global_mapping)["sdpa"]
            monkeypatch.setitem(registry, "sdpa", lambda m, q, *args, **rest: sdpa(m, -q, *args, **rest))
        elif what == "config":
            for model in pair.models:
                model.config.num_hidden_layers = 1
        else:
            hook = nn.modules.module.register_module_forward_hook
            stack.enter_context(hook(lambda m, _, y: 2 * y if isinstance(m, nn.Embedding) else y))
        pair.train([text(1, gpu), text(2, gpu)])
    assert "graph" in pair.used, pair.ours.explain()


def test_a_call_that_finds_nothing_changed_does_not_walk_the_model(gpu, monkeypatch):
    pair = Pair(mlp(gpu), without=QUICK, loss_fn=squares).train([points(0, gpu)])
    monkeypatch.delattr(containers.Container, "read")  # it would take longer than a small model's whole step
    assert "graph" in pair.train([points(1, gpu)]).used


def test_a_weight_whose_data_is_replaced_is_replaced_once_a_call(gpu):
    def with_momentum(model, x):
        model[0].bias.data = model[0].bias.data * 0.5
        return squares(model, x)

    Pair(mlp(gpu), without=QUICK, loss_fn=with_momentum).train([points(0, gpu)] * 3)


def test_a_module_that_only_the_loss_holds_gets_its_gradients_and_sees_each_batch_once(gpu):
    def train(make_step, **options):
        model, projector = mlp(gpu), nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2)).to(gpu)
        step = make_step(model, adamw(model), loss_fn=lambda m, x: squares(projector, m(x)), **options)
        second = torch.optim.SGD(projector.parameters(), 0.1)
        for seed in range(3):
            step(points(seed, gpu))
            second.step()
            second.zero_grad()
        return step, projector.state_dict()

    step, ours = train(stepbench.compile_step, without=QUICK)
    torch.testing.assert_close(ours, train(PlainStep)[1], rtol=1e-3, atol=1e-4)
    assert "graph" in used(step)


@pytest.mark.slow
def test_a_hook_within_one_block_runs_and_a_new_head_is_found(gpu):
    pair = Pair(build("llama", gpu, initializer_range=0.3))
    pair(text(0, gpu))
    for model in pair.models:
        model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: 3 * output)
        old, model.lm_head = model.lm_head, nn.Linear(32, model.lm_head.out_features, bias=False)
        model.lm_head.weight = old.weight
    assert {"graph", "compile", "head"} <= pair.train([text(1, gpu)]).used


@pytest.mark.parametrize("keeps", [False, True])
def test_logits_are_computed_before_the_update_if_they_are_kept_and_else_never(gpu, keeps, monkeypatch):
    kept, computed, compute = [], [], lazy_logits._Family.compute

    def loss(model, batch):
        output = model(**batch)
        kept.extend([output.logits] * keeps)
        return output.loss

    monkeypatch.setattr(lazy_logits._Family, "compute", lambda family: computed.append(compute(family)))
    pair = Pair(build("llama", gpu), without=QUICK, loss_fn=loss).train([text(0, gpu)])
    assert "head" in pair.used and bool(computed) == keeps
    if keeps:
        ours, plain = kept
        torch.testing.assert_close(ours + 0, plain)


@pytest.mark.parametrize("name", ["kernels", "tabnanny"])
def test_a_file_of_the_users_is_no_library_whatever_its_name(gpu, name, tmp_path, monkeypatch):
    (file := tmp_path / "weight").write_text("1")
    source = "def hook(module, args, y):\n    return y * float(file.read_text())\n"
    monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    module.__file__, module.file = str(tmp_path / f"{name}.py"), file
    exec(source, vars(module))
    model = mlp(gpu)
    model[0].register_forward_hook(module.hook)
    pair = Pair(model, without=QUICK, loss_fn=squares).train([points(0, gpu)])
    file.write_text("3")
    pair.train([points(1, gpu)])


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
        (torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
        (torch.backends.cuda.matmul, "allow_fp16_accumulation"),
        (torch.backends.cudnn, "benchmark"),
        (torch.backends.mkldnn, "enabled"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_deferred_call_gets_back_the_backend_flags_that_were_set_around_it(owner, name):
    usual = getattr(owner, name)
    setattr(owner, name, not usual)
    flags = Flags.now("cpu")
    setattr(owner, name, usual)
    with flags.applied("cpu"):
        assert getattr(owner, name) is not usual
    assert getattr(owner, name) is usual
