"""`.grad` behaves as in a plain loop, and an update is the mean over all of its labels."""

import copy
import ctypes

import accelerate
import pytest
import torch
from training import Pair, adamw, build, mlp, points, squares, text, used

import stepbench

pytestmark = pytest.mark.usefixtures("quick_compiler")
QUICK = ["compile"]


def sgd(model):
    return torch.optim.SGD(model.parameters(), 1.0)


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def assert_same_move(ours, plain, start):
    assert (flat(ours) - flat(plain)).norm() <= 1e-4 * (flat(plain) - start).norm()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_gradient_of_another_backward_pass_is_added(gpu, accumulate):
    pair, in_graph = Pair(mlp(gpu), without=QUICK, loss_fn=squares, accumulate=accumulate), []
    for seed in range(6):
        for model in pair.models if seed in (1, 2, 3) else ():
            model[0].bias.sum().backward()
        pair(points(seed, gpu))
        in_graph.append("update" in pair.used)
    pair.assert_same_weights()
    assert "graph" in pair.used and in_graph == [n not in (1, 2, 3) for n in range(6)]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_throws_away_a_micro_batch(gpu, set_to_none):
    pair = Pair(mlp(gpu), without=QUICK, loss_fn=squares, accumulate=3)
    for step in (pair.ours, pair.plain):
        assert step(points(0, gpu) * torch.nan).isnan()
    for optimizer in pair.optimizers:
        optimizer.zero_grad(set_to_none)
    pair(points(1, gpu))
    torch.testing.assert_close(*(model[0].weight.grad for model in pair.models))
    pair.train(points(seed, gpu) for seed in range(4))


def test_a_micro_batch_that_is_zeroed_through_data_stays_out_of_a_flush():
    model = mlp("cpu")
    step, start = (
        stepbench.compile_step(model, sgd(model), loss_fn=squares, accumulate=3, without=QUICK),
        flat(model),
    )
    step(points(0, "cpu") * torch.nan)
    for weight in model.parameters():
        weight.grad.data.zero_()
    step.flush()
    assert torch.equal(flat(model), start)


def ragged(device):
    whole = text(0, device, batch=4, length=12)
    whole["labels"][1, :-2] = whole["labels"][2] = whole["labels"][3, 5:] = -100
    return whole, [{name: tensor[at : at + 1] for name, tensor in whole.items()} for at in range(4)]


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5"])
@pytest.mark.parametrize(("accumulate", "order"), [(4, [0, 1, 2, 3]), (7, [2, 1, 0, 3])])
def test_micro_batches_are_weighted_by_their_labels(gpu, name, accumulate, order):
    (whole, parts), ours = ragged(gpu), build(name, gpu)
    plain, start = copy.deepcopy(ours), flat(ours)
    plain(**whole).loss.backward()
    sgd(plain).step()
    step = stepbench.compile_step(ours, sgd(ours), accumulate=accumulate, without=QUICK)
    for at in order:
        step(parts[at])
    assert step.updated == (accumulate == 4)
    step.flush()
    assert step.updated == (accumulate != 4) and "graph" in used(step)
    assert_same_move(ours, plain, start)


@pytest.mark.parametrize("counts", [False, True])
@pytest.mark.parametrize("other_before", [0, 1, 2])
def test_flush_takes_the_mean_of_what_there_is_and_leaves_other_gradients_unscaled(gpu, counts, other_before):
    def loss_fn(model, x):
        return {"loss": squares(model, x), "num_items": len(x)} if counts else squares(model, x)

    ours, plain, parts = mlp(gpu), mlp(gpu), [points(0, gpu, 2), points(1, gpu, 7)]
    start = flat(ours)
    mean = squares(plain, torch.cat(parts)) if counts else sum(squares(plain, x) for x in parts) / 2
    (mean + plain[0].bias.sum()).backward()
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
    sgd(plain).step()
    options = {"loss_fn": loss_fn, "accumulate": 5, "max_grad_norm": 0.5, "without": QUICK}
    step = stepbench.compile_step(ours, sgd(ours), **options)
    actions = [lambda x=x: step(x) for x in parts]
    actions.insert(other_before, lambda: ours[0].bias.sum().backward())
    for action in (*actions, step.flush):
        action()
    assert_same_move(ours, plain, start)
    torch.testing.assert_close(step.grad_norm, norm)
    assert all(weight.grad is None for weight in ours.parameters())


def test_gradients_that_cannot_be_told_apart_are_not_weighted_by_guesswork():
    model = mlp("cpu")
    optimizer, start = sgd(model), flat(model)
    step = stepbench.compile_step(model, optimizer, loss_fn=squares, accumulate=3, without=QUICK)
    step(points(0, "cpu"))
    optimizer.zero_grad(set_to_none=False)
    model[0].bias.sum().backward()
    with pytest.raises(stepbench.UsageError, match="set_to_none=True"):
        step.flush()
    assert torch.equal(flat(model), start) and torch.equal(model[0].bias.grad, torch.ones(10))


@pytest.mark.parametrize("count", [-1, "many", torch.ones(2)])
def test_a_bad_count_is_named(count):
    model = mlp("cpu")
    options = {"loss_fn": lambda m, x: (squares(m, x), {"num_items": count}), "without": QUICK}
    with pytest.raises(stepbench.UsageError, match="`num_items` must be a count"):
        stepbench.compile_step(model, sgd(model), accumulate=2, **options)(points(0, "cpu"))


class Optimistic(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= 0.1 * (2 * weight.grad - self.state[weight].get("last", weight.grad))
            self.state[weight]["last"] = weight.grad


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_optimizer_may_keep_a_gradient(gpu, accumulate):
    pair = Pair(mlp(gpu), Optimistic, QUICK, loss_fn=squares, accumulate=accumulate)
    assert "graph" in pair.train(points(seed, gpu) for seed in range(6)).used


def test_a_hook_sees_the_accumulated_gradient(gpu):
    pair = Pair(mlp(gpu), without=QUICK, loss_fn=squares, accumulate=3)

    def clamp(weight):
        weight.grad.clamp_(-0.01, 0.01)

    for model in pair.models:
        model[0].weight.register_post_accumulate_grad_hook(clamp)
    pair.train(points(seed, gpu) for seed in range(6))


def test_an_update_that_accelerate_would_skip_is_refused():
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    try:
        model, optimizer = accelerator.prepare(model := mlp("cpu"), adamw(model))
        step = stepbench.compile_step(model, optimizer, loss_fn=squares, accumulate=2, without=QUICK)
        for seed in range(2):
            start = flat(model)
            with accelerator.accumulate(model):
                step(points(seed, "cpu"))
            assert step.updated == bool(seed) == (not torch.equal(flat(model), start))
        step(points(2, "cpu"))
        with accelerator.accumulate(model), pytest.raises(stepbench.UsageError, match="would skip it"):
            step(points(3, "cpu"))
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.state.GradientState._reset_state()


@pytest.mark.parametrize("between", ["keep", "clip", "zero"])
def test_foreach_operators_that_ignore_copy_on_write_change_nothing(gpu, monkeypatch, between):
    """CUDA's do. On the simulated GPU, stand-ins write through the shared memory as they do."""

    def through_shared_memory(real):
        def write(targets, *args, **kwargs):
            sizes = [(ctypes.c_float * t.numel(), torch._C._data_address(t), t) for t in targets]
            aliases = [
                torch.frombuffer(kind.from_address(at), dtype=t.dtype).view_as(t) for kind, at, t in sizes
            ]
            real(aliases, *args, **kwargs)
            torch.autograd.graph.increment_version(targets)

        return write

    for name in ("_foreach_add_", "_foreach_mul_", "_foreach_zero_") if gpu.type == "cpu" else ():
        monkeypatch.setattr(torch, name, through_shared_memory(getattr(torch, name)))
    ours, plain = models = mlp(gpu), mlp(gpu)
    start, optimizers = flat(ours), [torch.optim.SGD(one.parameters(), 1.0, foreach=True) for one in models]
    step = stepbench.compile_step(ours, optimizers[0], loss_fn=squares, accumulate=3, without=QUICK)
    for seed in range(3):
        step(batch := points(seed, gpu))
        (squares(plain, batch) / 3).backward()
        if seed == 0:
            kept = [(p.grad, p.grad.clone()) for p in ours.parameters() if between == "keep"]
            for model, optimizer in zip(models, optimizers, strict=True):
                if between == "clip":
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True)
                elif between == "zero":
                    optimizer.zero_grad(set_to_none=False)
    optimizers[1].step()
    assert_same_move(ours, plain, start)
    assert all(torch.equal(*pair) for pair in kept)
