"""A module whose Python is skipped gives what it would have given, and keeps its techniques where it can."""

import functools
import gc
import os
import types
import weakref

import peft
import pytest
import torch
from torch import nn
from training import Pair, PlainStep, adamw, build, detail, mlp, points, squares, text, used

import stepbench
from stepbench.runtime.state.python_state import PythonState
from stepbench.runtime.user_code import CodeLog

pytestmark = pytest.mark.usefixtures("quick_compiler")
QUICK = ["compile"]


class Net(nn.Module):
    def __init__(self, body, device):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.body = nn.Linear(6, 6).to(device), body
        self.state, self.total = types.SimpleNamespace(calls=0), torch.zeros((), device=device)

    def forward(self, x):
        return self.body(self, self.layer(x))


def test_an_object_that_a_module_returns_is_its_own(gpu):
    def loss_fn(model, x):
        y, state = model(x)
        state.calls += 1
        return y.square().mean()

    pair = Pair(Net(lambda net, y: (y, net.state), gpu), without=QUICK, loss_fn=loss_fn)
    assert pair.train([points(0, gpu)] * 3).models[0].state.calls == 3


def test_a_tensor_keeps_its_attributes_on_the_way_in_and_out(gpu):
    def tagging(net, y):
        y.aux = y.abs().mean()
        return y

    class Reading(nn.Linear):
        def forward(self, y):
            return super().forward(y) + getattr(y, "aux", 0)

    model = nn.Sequential(Net(tagging, gpu), Reading(6, 2).to(gpu))
    Pair(model, without=QUICK, loss_fn=lambda m, x: squares(m[1], m[0](x))).train([points(0, gpu)] * 2)


def test_a_write_in_the_backward_pass_happens_once_a_call(gpu):
    class Summing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y, net):
            ctx.net = net
            return y.clone()

        @staticmethod
        def backward(ctx, gradient):
            ctx.net.total.add_(gradient.abs().sum())
            return gradient, None

    pair = Pair(Net(lambda net, y: Summing.apply(y, net), gpu), without=QUICK, loss_fn=squares)
    torch.testing.assert_close(*(model.total for model in pair.train([points(0, gpu)] * 2).models))


@pytest.mark.parametrize("what", ["cache", "environment"])
def test_what_dynamo_does_not_guard_is_not_compiled_in(what, monkeypatch):
    source = types.SimpleNamespace(value=1.0)
    read = functools.cache(lambda: source.value) if what == "cache" else lambda: float(os.getenv("GAIN", 1))
    pair = Pair(Net(lambda net, y: y * read(), "cpu"), loss_fn=squares)
    pair.train([points(0, "cpu")] * 3)
    source.value = 3.0
    monkeypatch.setenv("GAIN", "3")
    pair.train([points(1, "cpu")])


def test_only_the_environment_variables_that_a_library_reads_are_guarded(monkeypatch):
    log = CodeLog()
    with log.watching():
        os.getenv("READ")
    state = PythonState(torch.device("cpu"), {}, log.functions)
    monkeypatch.setenv("UNREAD", "1")
    assert state.change() is None
    monkeypatch.setenv("READ", "1")
    assert state.change() == "os.environ.READ"


def test_a_cache_that_fills_once_costs_no_technique(gpu):
    def caching(net, y):
        if not hasattr(net, "table"):
            net.table = torch.arange(6.0, device=y.device)
        return y * net.table

    assert {"graph", "compile"} <= Pair(Net(caching, gpu), loss_fn=squares).train([points(0, gpu)] * 3).used


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_layer_follows_its_mode(gpu):
    model = mlp(gpu, torch.jit.script(nn.BatchNorm1d(10, affine=False)))
    pair = Pair(model, without=QUICK, loss_fn=squares).train([points(0, gpu)] * 2)
    for one in pair.models:
        one.eval()
    pair.train([points(1, gpu)])


def test_a_reference_model_without_its_adapters_keeps_the_graph(gpu):
    def preference(model, batch):
        with torch.no_grad(), model.disable_adapter():
            reference = model(**batch).loss
        return -nn.functional.logsigmoid(reference - model(**batch).loss)

    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    pair = Pair(peft.get_peft_model(build("llama", gpu), config), without=QUICK, loss_fn=preference)
    assert "1 kept" in detail(pair.train(text(seed, gpu) for seed in range(4)).ours, "graph")


@pytest.mark.slow
def test_generating_inside_the_loss(gpu):
    def on_own_text(model, batch):
        ids = model.generate(batch["input_ids"], max_new_tokens=2, do_sample=False)
        return model(ids, labels=ids).loss

    Pair(build("llama", gpu, initializer_range=0.3), loss_fn=on_own_text).train([text(0, gpu)])


def test_a_cache_that_compiled_blocks_left_empty_cannot_be_used(gpu):
    model = build("llama", gpu, use_cache=True)
    step = stepbench.compile_step(model, adamw(model), loss_fn=lambda m, batch: m(**batch))
    step(text(0, gpu))
    (cache,) = (one for one in step.extras.values() if hasattr(one, "layers"))
    with pytest.raises(stepbench.UnsupportedError, match="key-value cache"):
        cache.layers[0].keys.sum()


def penalty(model, x, then=lambda y: None):
    x = (x + 1).requires_grad_()
    then(y := model(x).sum())
    return torch.autograd.grad(y, x, create_graph=True)[0].square().mean()


def test_a_gradient_penalty_is_right_or_refused(gpu):
    Pair(mlp(gpu), loss_fn=penalty).train([points(0, gpu)] * 3)
    options = {"loss_fn": functools.partial(penalty, then=torch.Tensor.item)}
    with pytest.raises(stepbench.UnsupportedError, match=r"takes gradients itself.*without=\["):
        Pair(mlp(gpu), **options)(points(0, gpu))
    Pair(mlp(gpu), without=["graph", "compile", "head", "direct"], **options).train([points(0, gpu)] * 2)


def test_kept_views_still_share_their_memory(gpu):
    def loss_fn(model, x):
        state = (y := model(x)).detach() * 1
        return y.square().mean(), (state, state[0])

    model = mlp(gpu)
    step = stepbench.compile_step(model, adamw(model), loss_fn=loss_fn, without=QUICK)
    step(points(0, gpu))
    step.extras[0].zero_()
    assert "graph" in used(step) and not step.extras[1].any()


def test_a_teacher_that_is_replaced_is_freed(gpu):
    def train(make_step, **options):
        model, held, teachers = mlp(gpu), types.SimpleNamespace(), []
        step = make_step(
            model, adamw(model), loss_fn=lambda m, x: (m(x) - held.teacher(x + 1)).square().mean(), **options
        )
        for seed in range(6):
            if seed % 2 == 0:
                held.teacher = Net(lambda net, y: y[:, :3], gpu).requires_grad_(False)
                teachers.append(weakref.ref(held.teacher.layer.weight))
            step(points(seed, gpu))
        gc.collect()
        return step, [one() is not None for one in teachers], model.state_dict()

    step, alive, ours = train(stepbench.compile_step, without=QUICK)
    torch.testing.assert_close(ours, train(PlainStep)[2], rtol=1e-3, atol=1e-5)
    assert alive == [False, False, True] and "graph" in used(step)


def reading(model, x):
    y = model(x)
    return y.square().mean() / (1 + y.abs().mean().item())


def hooking_late(model, x):
    loss = (y := model(x)).square().mean()
    y.register_hook(torch.neg)
    return loss


@pytest.mark.parametrize("loss_fn", [squares, reading, hooking_late])
def test_under_the_profiler(gpu, loss_fn):
    pair = Pair(mlp(gpu), without=QUICK, loss_fn=loss_fn)
    options = {
        "activities": [torch.profiler.ProfilerActivity.CPU],
        "record_shapes": True,
        "profile_memory": True,
    }
    with torch.profiler.profile(**options):
        pair.train([points(0, gpu)] * 2)


@pytest.mark.gpu
def test_layerdrop_at_a_rate_of_zero_advances_the_cpus_generator_in_a_replay():
    pair = Pair(build("opt", "cuda"), without=QUICK)
    for seed in range(3):
        with torch.random.fork_rng([]):
            pair.plain(text(seed, "cuda"))
            expected = torch.get_rng_state()
        pair.ours(text(seed, "cuda"))
        assert torch.equal(torch.get_rng_state(), expected) and "graph" in pair.used
