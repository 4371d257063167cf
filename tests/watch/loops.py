"""Training loops of many kinds under the real hooks, in one process, on a clock that only `spend` moves.

Run as a script, it prints each loop's messages as JSON. So every time is known exactly.
"""

import concurrent.futures
import contextlib
import itertools
import json
import multiprocessing
import threading
import traceback
import tracemalloc
import types
import warnings
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from stepbench.watcher import clock, hooks
from stepbench.watcher.session import Session
from stepbench.watcher.stopping import StepsDone

DATA, FORWARD, BACKWARD, UPDATE, OTHER = 50, 10, 20, 5, 1
LOOPS = {}
X = torch.ones(2, 2)


class Machine:
    """The host's time, and when a pretended GPU will have done all that is queued."""

    host = queued_until = 0.0
    gpu = capturing = False
    events = synchronisations = 0


def spend(ms):
    Machine.host += ms


def compute(ms):
    if Machine.gpu:
        Machine.queued_until = max(Machine.queued_until, Machine.host) + ms
    else:
        spend(ms)


def wait_for_gpu():
    Machine.host = max(Machine.host, Machine.queued_until)


class Event:
    """Refuses what CUDA refuses."""

    def __init__(self, enable_timing):
        assert enable_timing
        Machine.events += 1

    def record(self, stream):
        assert stream == "training stream" and not Machine.capturing
        self.at = max(Machine.host, Machine.queued_until)

    def query(self):
        assert not Machine.capturing
        return self.at <= Machine.host

    def synchronize(self):
        Machine.synchronisations += 1
        Machine.host = max(Machine.host, self.at)

    def elapsed_time(self, end):
        assert self.query() and end.query()
        return end.at - self.at


@contextlib.contextmanager
def pretended_gpu():
    stats = {"allocated_bytes": {"all": {"current": 1, "peak": 2}}, "reserved_bytes": {"all": {"peak": 3}}}
    with (
        mock.patch.object(Machine, "gpu", True),
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.multiple(
            torch.cuda,
            Event=Event,
            current_stream=lambda device: "training stream",
            is_current_stream_capturing=lambda: Machine.capturing,
            memory_stats_as_nested_dict=lambda device: stats,
        ),
    ):
        yield


@torch.library.custom_op("loops::work", mutates_args=())
def work(x: torch.Tensor, forward: int, backward: int) -> torch.Tensor:
    compute(forward)
    return x.clone()


work.register_fake(lambda x, forward, backward: torch.empty_like(x))
work.register_autograd(
    lambda ctx, grad: (work(grad, ctx.ms, 0), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "ms", inputs[2]),
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        return work(self.layer(x), FORWARD, BACKWARD)


class Loss(nn.Module):
    def forward(self, y):
        return work(y, 3, 0).sum()


class Descent(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})

    def step(self, closure=None):
        if closure:
            closure()
        weight = self.param_groups[0]["params"][0].detach()
        weight.copy_(work(weight, UPDATE, 0))


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, count, start_ms=0):
        self.count, self.start_ms = count, start_ms

    def __iter__(self):
        spend(self.start_ms)
        return map(self.batch, range(self.count))

    def batch(self, index):
        spend(DATA)
        return X


def batches(count=8, start_ms=0):
    return DataLoader(Batches(count, start_ms), batch_size=None)


def training():
    model = Net()
    return model, Descent(model)


def learn(model, optimizer, x):
    model(x).sum().backward()
    optimizer.step()
    spend(OTHER)


def loop(function=None, *, name=None, **settings):
    if function is None:
        return lambda function: loop(function, name=name, **settings)
    LOOPS[name or function.__name__] = (function, settings)
    return function


@loop
@loop(name="stopped", steps=2)
@loop(name="gpu_ahead", gpu=True)
def plain():
    model, optimizer = training()
    spend(1000)
    for x in batches():
        learn(model, optimizer, x)
    return Machine.synchronisations


@loop
def accumulation():
    model, optimizer = training()
    for index, x in enumerate(batches(24), 1):
        model(x).sum().backward()
        if index % 3 == 0:
            optimizer.step()
            spend(OTHER)


@loop
def no_loader():
    model, optimizer = training()
    for _ in range(8):
        learn(model, optimizer, X)


@loop
def no_module():
    model, optimizer = training()
    for x in batches():
        learn(lambda x: work(x @ model.layer.weight, FORWARD, BACKWARD), optimizer, x)


@loop
def epochs():
    model, optimizer = training()
    loader = batches(4, start_ms=300)
    for _ in range(2):
        for x in loader:
            learn(model, optimizer, x)


@loop
def loss_module_and_metric():
    model, optimizer = training()
    loss, metric = Loss(), Loss()
    for x in batches():
        loss(model(x)).backward()
        optimizer.step()
        metric(x)


@loop
def closure():
    model, optimizer = training()
    for index, x in enumerate(batches()):

        def passes(x=x):
            model(x).sum().backward()
            spend(OTHER)

        optimizer.step(passes) if index % 2 else optimizer.step(closure=passes)


@loop
def closure_with_attributes():
    class Passes:
        def __call__(self):
            self.loss = model(x).sum()
            self.loss.backward()
            spend(OTHER)

    class Reading(Descent):
        def step(self, closure):
            super().step(closure)
            closure.seen = closure.loss

    model, unused = training()
    optimizer, passes = Reading(model), Passes()
    del unused
    for x in batches():  # noqa: B007
        optimizer.step(passes)
        assert passes.seen is passes.loss


@loop
def subclass_and_wrapper():
    class Subclass(Descent):
        def step(self, closure=None):
            super().step(closure)

    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.step = inner.step

    model, unused = training()
    optimizer = Wrapper(Subclass(model))
    for x in batches():
        learn(model, optimizer, x)
    return bool(unused)


@loop
def step_inside_a_module():
    class Whole(Net):
        def forward(self, x):
            learn(super().forward, optimizer, x)

    model = Whole()
    optimizer = Descent(model)
    for x in batches():
        model(x)


@loop
def in_a_thread():
    thread = threading.Thread(target=plain)
    thread.start()
    thread.join()


@loop
def gan():
    (generator, generator_optimizer), (critic, critic_optimizer) = training(), training()
    for x in batches():
        with torch.no_grad():
            fake = generator(x)
        learn(critic, critic_optimizer, fake)
        learn(lambda x: critic(generator(x)), generator_optimizer, x)


@loop
def two_optimizers_one_loss():
    model, optimizer = training()
    second = Descent(model)
    for x in batches():
        learn(model, optimizer, x)
        second.step()


@loop
def new_optimizer_each_step():
    model = Net()
    for x in batches():
        learn(model, Descent(model), x)


@loop
def gradient_penalty():
    model, optimizer = training()
    for x in batches():
        y = model(x).sum()
        (slope,) = torch.autograd.grad(y, model.layer.weight, retain_graph=True)
        (y + slope.sum()).backward()
        optimizer.step()
        spend(OTHER)


@loop
def scaler():
    def slow_to_list(parameters):
        spend(2)
        yield from parameters

    model, optimizer = training()
    scaler = torch.amp.GradScaler("cpu")
    for index, x in enumerate(batches(10)):
        scaler.scale(model(x).sum() * (torch.inf if index in (0, 6) else 1)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(slow_to_list(model.parameters()), 1.0)
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
        spend(OTHER)


def checkpointed(reentrant):
    model, optimizer = training()
    for x in batches():
        with torch.utils.checkpoint.set_checkpoint_early_stop(False):
            learn(
                lambda x: checkpoint(model, x, use_reentrant=reentrant), optimizer, x.clone().requires_grad_()
            )


loop(lambda: checkpointed(True), name="reentrant_checkpoint")
loop(lambda: checkpointed(False), name="checkpoint")


@loop
def update_in_backward():
    model, optimizer = training()
    model.layer.bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    for x in batches():
        model(x).sum().backward()
        spend(OTHER)


def evaluate(model, source, context, eval_mode):
    model.train(not eval_mode)
    with context():
        for x in source:
            Loss()(model(x))
            spend(2)
    spend(7)
    model.train()


def evaluating(context, eval_mode, loader, every, early=False, teacher=False, other_model=False):
    def run():
        model, optimizer = training()
        frozen, evaluated = Net().eval(), Net() if other_model else model
        train = batches(12)
        source = {"own": batches(3, start_ms=100), "none": [X] * 3}[loader]
        for index, x in enumerate(train, 1):
            if early and index % every == 0:
                evaluate(evaluated, source, context, eval_mode)
            if teacher:
                with torch.no_grad():
                    frozen(x)
            learn(model, optimizer, x)
            if not early and index % every == 0:
                evaluate(evaluated, source, context, eval_mode)

    return run


_CONTEXTS = {"no_grad": torch.no_grad, "inference": torch.inference_mode, "grad": contextlib.nullcontext}
for context, eval_mode, loader, every, early in itertools.product(
    _CONTEXTS, (True, False), ("own", "none"), (1, 4), (False, True)
):
    # Nothing tells these from training: docs/watch.md says so.
    if not eval_mode and loader == "none" and (context == "grad" or (early and every == 1)):
        continue
    mode, when = "eval" if eval_mode else "train", "early" if early else "late"
    name = f"evaluation-{context}-{mode}-{loader}-{every}-{when}"
    loop(evaluating(_CONTEXTS[context], eval_mode, loader, every, early), name=name)
loop(
    evaluating(torch.no_grad, True, "none", 4, True, other_model=True),
    name="evaluation-copy-eval-none-4-early",
)
loop(evaluating(torch.no_grad, True, "own", 4, teacher=True), name="teacher")
loop(evaluating(torch.no_grad, True, "own", 4, early=True, teacher=True), name="teacher_after_evaluation")
loop(evaluating(torch.no_grad, True, "own", 4), name="gpu_evaluation", gpu=True)


@loop
def trained_in_eval_mode():
    model, optimizer = training()
    for index, x in enumerate(batches()):
        learn(model.train(index < 5), optimizer, x)


@loop
def evaluated_on_the_training_loader():
    model, optimizer = training()
    loader = batches(4)
    for _ in range(2):
        for x in loader:
            learn(model, optimizer, x)
        evaluate(model, loader, torch.no_grad, True)


@loop
def long_evaluation():
    model, optimizer = training()
    for index, x in enumerate(batches()):
        learn(model, optimizer, x)
        if index == 5:
            evaluate(model, batches(1000), torch.no_grad, True)


@loop(gpu=True)
def gpu_waited_for():
    model, optimizer = training()
    for x in batches():
        learn(model, optimizer, x)
        wait_for_gpu()


@loop(gpu=True)
def gpu_far_behind():
    model, optimizer = training()
    for index in range(200):
        learn(model, optimizer, X)
        if index % 10 == 9:
            wait_for_gpu()
    return {"events": Machine.events, "synchronisations": Machine.synchronisations}


@loop(gpu=True)
def gpu_capture():
    model, optimizer = training()
    for index, x in enumerate(batches()):
        Machine.capturing = index == 7
        learn(model, optimizer, x)
    Machine.capturing = False


@loop(gpu=True)
def gpu_error():
    model, optimizer = training()
    with contextlib.ExitStack() as stack:
        for index, x in enumerate(batches()):
            if index == 6:
                stack.enter_context(mock.patch.object(Event, "query", side_effect=RuntimeError("CUDA error")))
            learn(model, optimizer, x)
    return "ran to its end"


@loop(keep=False)
def many_steps():
    model = nn.Linear(1, 1)
    optimizer = type("Idle", (Descent,), {"step": lambda self: None})(model)
    sizes = []
    tracemalloc.start()
    for count in (50, 400):
        for x in DataLoader([X[0, :1]] * count, batch_size=None):
            model(x).backward()
            optimizer.step()
        own = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/stepbench/watcher/*")])
        sizes.append(sum(trace.size for trace in own.traces))
    tracemalloc.stop()
    return sizes


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", **options)


def compiled_model():
    model, optimizer = training()
    runner = compiled(model, fullgraph=True)
    for index, x in enumerate(batches()):
        learn(runner, optimizer, x)
        if index == 5:
            evaluate(runner, batches(3), torch.no_grad, True)


def compiled_in_place():
    model, optimizer = training()
    model.compile(backend="eager", fullgraph=True)
    for x in batches():
        learn(model, optimizer, x)


def compiled_function():
    model, optimizer = training()
    model.layer.register_forward_hook(lambda module, inputs, output: output + 1)
    forward = torch.compile(lambda x: model(x).sum(), backend="eager", fullgraph=True)
    for x in batches():
        learn(forward, optimizer, x)


def compiled_with_a_break():
    class Broken(Net):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x + 1)

    model = nn.Sequential(Broken())
    optimizer, runner = Descent(model), torch.compile(model, backend="eager")
    for x in batches():
        learn(runner, optimizer, x)


def compiled_update():
    model, optimizer = training()
    update = types.SimpleNamespace(
        step=torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)
    )
    for x in batches():
        learn(model, update, x)


def compiled_whole_step():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    optimizer.register_step_pre_hook(lambda *_: (work(X, UPDATE, 0), None)[1])

    @torch.compile(backend="eager")
    def step(x):
        model(x).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    for x in batches():
        step(x)
        spend(OTHER)


def compiled_clipping():
    model, optimizer = training()
    clip = torch.compile(nn.utils.clip_grad_norm_, backend="eager")
    for x in batches():
        model(x).sum().backward()
        clip(list(model.parameters()), 1.0)
        optimizer.step()
        spend(OTHER)


def compiled_again():
    model, optimizer = training()
    runner = torch.compile(model, backend="eager")
    for index, x in enumerate(batches()):
        learn(runner, optimizer, x if index < 5 else torch.ones(3, 2))


COMPILED = [function for name, function in list(globals().items()) if name.startswith("compiled_")]


def what_dynamo_did(function):
    from torch._dynamo.utils import counters

    torch._dynamo.reset()
    counters.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        function()
    return {
        "frames": counters["frames"]["ok"],
        "graphs": counters["stats"]["unique_graphs"],
        "operators": counters["stats"]["calls_captured"],
        "breaks": sum(counters["graph_break"].values()),
        "warnings": sorted({str(one.message) for one in caught if one.category is UserWarning}),
    }


for function in COMPILED:
    loop(lambda function=function: what_dynamo_did(function), name=function.__name__)


def watched(session, function, gpu=False, steps=None, keep=True):
    messages, returned = [], None
    Machine.events = Machine.synchronisations = 0
    session.__init__(lambda *message: keep and messages.append(message), steps, None)
    with pretended_gpu() if gpu else contextlib.nullcontext():
        try:
            returned = function()
        except StepsDone:
            returned = "stopped"
        except Exception:
            messages.append(("warning", traceback.format_exc()))
        session.finish()
    return {"messages": messages, "returned": returned}


def unwatched():
    return {function.__name__: what_dynamo_did(function) for function in COMPILED}


def main():
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        baseline = pool.submit(unwatched).result()
    clock.time = types.SimpleNamespace(perf_counter=lambda: Machine.host / 1000)
    session = Session(print, None, None)
    hooks.install(session)
    results = {name: watched(session, function, **settings) for name, (function, settings) in LOOPS.items()}
    return results | {"unwatched": baseline}


if __name__ == "__main__":
    print(json.dumps(main()))
