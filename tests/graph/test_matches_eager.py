"""A traced step trains as the plain loop does, with no budget and with the smallest."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from traced import SMALLEST, TracedPair, smallest_budget
from training import SIZES, VOCABULARY, adamw, build, mlp, points, squares, text

import stepbench

budgets = pytest.mark.parametrize("budget", [None, SMALLEST])
DROPOUT = {
    "gpt2": {"resid_pdrop": 0.1, "attn_pdrop": 0.1, "embd_pdrop": 0.1},
    "llama": {"attention_dropout": 0.1, "tie_word_embeddings": True},
    "bert": {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1},
    "t5": {"dropout_rate": 0.1},
    "opt": {"dropout": 0.1},
}


def images(seed, device):
    generator = torch.Generator().manual_seed(seed)
    pixels, labels = (
        torch.randn(4, 3, 32, 32, generator=generator),
        torch.randint(2, (4,), generator=generator),
    )
    return {"pixel_values": pixels.to(device), "labels": labels.to(device)}


def vision(name, device):
    t, tower = transformers, {**SIZES, "image_size": 32, "patch_size": 8}
    torch.manual_seed(0)
    if name == "vit":
        model = t.ViTForImageClassification(t.ViTConfig(**tower, hidden_dropout_prob=0.1))
    elif name == "resnet":
        config = t.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2])
        model = t.ResNetForImageClassification(config)
    else:
        words = {**SIZES, "vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
        model = t.CLIPModel(
            t.CLIPConfig(text_config=words, vision_config={**tower, "attention_dropout": 0.1})
        )
    return model.to(device).train()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "budget"), [*((name, SMALLEST) for name in DROPOUT), ("gpt2", None)])
def test_text_models_with_dropout_and_padding(device, name, budget):
    # Without padding, eager drops the mask and gives grouped queries to another kernel, with other draws.
    least = int(name == "llama" and device.type == "cuda")

    def batch(seed):
        return text(seed, device, batch=4, length=32, padded=least + seed % 4)

    pair = TracedPair(build(name, device, **DROPOUT[name]), batch(0), memory_budget=budget)
    pair.train(map(batch, range(8)))
    assert ("recompute" in pair.roles()) == bool(budget)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vit", "resnet", "clip"])
def test_vision_models(device, name):
    def batch(seed):
        found = images(seed, device)
        if name == "clip":
            found = {**found, "input_ids": text(seed, device, batch=4)["input_ids"], "return_loss": True}
            del found["labels"]
        return found

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False, deterministic=True):
        pair = TracedPair(vision(name, device), batch(0), memory_budget=SMALLEST, tolerance=5e-3)
        pair.train(map(batch, range(5)))
    assert "recompute" in pair.roles()


@pytest.mark.slow
@budgets
def test_autocast_with_clipping_and_extras(device, budget):
    def loss_fn(model, batch):
        output = model(**batch)
        return output.loss, {"top": output.logits.argmax(-1), "name": "run"}

    options = {"loss_fn": loss_fn, "autocast": torch.bfloat16, "max_grad_norm": 0.5, "tolerance": 0.05}
    pair = TracedPair(build("llama", device), text(0, device), memory_budget=budget, **options)
    pair(text(0, device))
    torch.testing.assert_close(pair.ours.grad_norm, pair.plain.grad_norm, rtol=1e-3, atol=0)
    assert torch.equal(pair.ours.extras["top"], pair.plain.extras["top"])
    assert pair.ours.extras["name"] == "run"
    assert pair.ours.grad_norm > 0.5
    pair.train(text(seed, device) for seed in range(1, 4))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.Adam, {"weight_decay": 0.1, "eps": 1e-3}),
        (torch.optim.Adam, {"amsgrad": True, "maximize": True, "eps": 1e-3}),
        (torch.optim.AdamW, {"weight_decay": 0.3, "foreach": True, "eps": 1e-3}),
        (torch.optim.AdamW, {"fused": True, "eps": 1e-3}),
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    ],
)
def test_optimizers_with_groups_a_schedule_and_frozen_weights(device, kind, options):
    def make(model):
        groups = [{"params": model[0].parameters(), "lr": 0.03}, {"params": model[1:].parameters()}]
        return kind(groups, lr=0.01, **options)

    model = mlp(device, nn.BatchNorm1d(10), nn.Dropout(0.3))
    model[0].bias.requires_grad_(False)
    pair = TracedPair(model, points(0, device), make, SMALLEST, loss_fn=squares)
    cycles = {"total_steps": 12, "cycle_momentum": "momentum" in options or kind is not torch.optim.SGD}
    schedules = [torch.optim.lr_scheduler.OneCycleLR(one, [0.05, 0.02], **cycles) for one in pair.optimizers]
    for seed in range(10):
        pair(points(seed, device))
        for schedule in schedules:
            schedule.step()
    pair.assert_same_weights()
    assert model[1].num_batches_tracked == 10


@budgets
def test_a_loss_scaler_skips_and_grows(device, budget):
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**21, growth_interval=3)
    options = {"loss_fn": squares, "autocast": torch.float16, "scaler": scaler, "max_grad_norm": 1.0}
    pair = TracedPair(mlp(device), points(0, device), memory_budget=budget, tolerance=0.05, **options)
    pair.train(points(seed, device) for seed in range(12))
    assert scaler.get_scale() == pair.plain.scaler.get_scale() < 2**21
    ours, plain = (next(iter(one.state.values()))["step"].item() for one in pair.optimizers)
    assert 0 < ours == plain < 12


@budgets
def test_a_step_of_the_users_own_with_micro_batches(device, budget):
    def train_step(model, optimizer, batch):
        optimizer.zero_grad()
        total = 0
        for half in batch.chunk(2):
            loss = squares(model, half) / 2
            loss.backward()
            total = total + loss.detach()
        nn.utils.clip_grad_value_(model.parameters(), 0.02)
        optimizer.step()
        return total

    model = mlp(device, nn.BatchNorm1d(10), nn.ReLU(inplace=True), nn.Dropout(0.3))
    pair = TracedPair(model, points(0, device, 4096), memory_budget=budget, step_fn=train_step)
    pair.train(points(seed, device, 4096) for seed in range(5))
    marks = [node.args[0] for node in pair.ours.module.graph.nodes if "end_of" in node.name]
    assert marks == ["forward", "backward", "forward", "backward", "optimizer"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_own_checkpointing_with_dropout(device, reentrant):
    def loss_fn(model, x):
        return checkpoint(model[1:], model[0](x), use_reentrant=reentrant).square().mean()

    pair = TracedPair(
        mlp(device, nn.Dropout(0.5)), points(0, device), memory_budget=SMALLEST, loss_fn=loss_fn
    )
    pair.train(points(seed, device) for seed in range(4))


@pytest.mark.slow
def test_a_mixture_of_experts():
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        **SIZES, vocab_size=VOCABULARY, num_key_value_heads=1, num_local_experts=4
    )
    pair = TracedPair(transformers.MixtralForCausalLM(config), text(0, "cpu"), memory_budget=SMALLEST)
    pair.train(text(seed, "cpu") for seed in range(3))


def test_the_users_own_scaler_is_left_ready(device):
    scalers = {}

    def train_step(model, optimizer, x):
        loss = squares(model, x)
        scalers[model].scale(loss).backward()
        scalers[model].step(optimizer)
        scalers[model].update()
        optimizer.zero_grad()
        return loss

    model, batch = mlp(device), points(0, device)
    optimizer, scalers[model] = (
        adamw(model),
        torch.amp.GradScaler(device.type, growth_interval=1, init_scale=1.0),
    )
    budget = smallest_budget(model, optimizer, batch, step_fn=train_step)
    graph = stepbench.trace_step(model, optimizer, batch, step_fn=train_step, memory_budget=budget)
    losses = [
        train_step(model, optimizer, batch),
        graph(batch),
        train_step(model, optimizer, batch),
        graph(batch),
    ]
    assert losses == sorted(losses, reverse=True)
    assert scalers[model].get_scale() == 16


def test_what_the_step_writes_into_its_batch_comes_back(device):
    def loss_fn(model, batch):
        output = torch.distributions.Normal(model(batch[0]), 1.0).mean + batch[1]
        batch[1].copy_(output.detach())
        return output.square().mean()

    model, x, state = mlp(device), points(0, device), torch.zeros(5, 3, device=device)
    graph = stepbench.trace_step(model, adamw(model, lr=0.0), (x, state), loss_fn=loss_fn)
    for _ in range(3):
        graph((x, state))
    torch.testing.assert_close(state, 3 * model(x))
    with pytest.raises(stepbench.UsageError, match="shares its memory"):
        graph((x, x[:, :3]))


def test_lora_and_transformers_checkpointing(device):
    peft = pytest.importorskip("peft")
    model = build("llama", device)
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.2, task_type="CAUSAL_LM"))
    TracedPair(model, text(0, device)).train(text(seed, device) for seed in range(4))


def test_it_takes_turns_with_the_plain_loop_and_with_checkpoints(device):
    pair = TracedPair(mlp(device), points(0, device), loss_fn=squares)
    pair.train(points(seed, device) for seed in range(3))
    for model, optimizer in zip(pair.models, pair.optimizers, strict=True):
        squares(model, points(9, device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        model.eval()
        model.train()
    pair.train(points(seed, device) for seed in range(3))


def test_a_kernel_whose_strides_the_fake_one_gets_wrong(device):
    def loss_fn(model, x):
        return model[1:](model[0](x).t().contiguous().t()).square().mean()

    model = mlp(device, nn.BatchNorm1d(10), nn.Dropout(0.5))
    TracedPair(model, points(0, device), loss_fn=loss_fn).train(points(seed, device) for seed in range(3))


def test_tracing_changes_nothing(device):
    model = mlp(device, nn.BatchNorm1d(10), nn.Dropout(0.5))
    optimizer, before, batch = adamw(model), copy.deepcopy(model.state_dict()), points(0, device)
    model[0].weight.grad = gradient = torch.ones_like(model[0].weight)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        next_draw = torch.rand(2, device=device)
    graph = stepbench.trace_step(model, optimizer, batch, loss_fn=squares)
    assert graph.analysis.time_ms > 0
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].weight.grad is gradient
    assert not optimizer.state
    assert optimizer.param_groups[0]["lr"] == 0.01
    assert torch.equal(torch.rand(2, device=device), next_draw)


def test_a_users_pass_takes_effect(gpu):
    model = mlp(gpu)
    graph = stepbench.trace_step(model, adamw(model, lr=0.0), points(0, gpu), loss_fn=squares)
    losses = [graph(points(0, gpu)) for _ in range(3)]
    nodes = len(graph.module.graph.nodes)
    graph.module.graph.eliminate_dead_code()
    assert len(graph.module.graph.nodes) == nodes
    (mean,) = graph.module.graph.find_nodes(op="call_function", target=torch.ops.aten.mean.default)
    mean.target = torch.ops.aten.sum.default
    graph.module.recompile()
    for _ in range(4):
        torch.testing.assert_close(graph(points(0, gpu)), 15 * losses[0])
    assert graph.without_cuda_graph is None


@budgets
def test_replays_follow_the_batch_the_rate_and_the_generator(gpu, budget):
    model = mlp(gpu, nn.BatchNorm1d(10), nn.Dropout(0.4), nn.GELU())
    pair = TracedPair(model, points(0, gpu, 4096), memory_budget=budget, loss_fn=squares)
    losses = []
    for seed in range(6):
        losses.append(pair(points(seed, gpu, 4096)))
        assert (pair.ours.without_cuda_graph is None) == (seed > 0)
        for optimizer in pair.optimizers:
            optimizer.param_groups[0]["lr"] *= 0.5
    assert len({loss.item() for loss in losses}) == 6
    for optimizer in pair.optimizers:
        optimizer.param_groups[0]["betas"] = (0.5, 0.9)
    pair(points(6, gpu, 4096))
    assert "beta1_0 has changed" in pair.ours.without_cuda_graph
    pair.train(points(seed, gpu, 4096) for seed in range(3))
    assert pair.ours.without_cuda_graph is None


def test_an_lstm_is_the_same_in_every_trace():
    """Its fake kernel gives two biases one gradient tensor, and its backward an empty workspace."""

    def step_fn(model, optimizer, x):
        optimizer.zero_grad()
        loss = model(x)[0].sum()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss

    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.1)

    batch = torch.randn(5, 3, 4)
    pairs = [TracedPair(nn.LSTM(4, 6), batch, sgd, step_fn=step_fn).train([batch] * 3) for _ in range(2)]
    assert pairs[0].ours.code == pairs[1].ours.code


@pytest.mark.filterwarnings("error:Accessing the data pointer", "ignore::FutureWarning")
def test_a_weight_that_each_step_computes_anew_gives_no_warning():
    model, batch = nn.utils.weight_norm(nn.Linear(6, 3)), points(0, "cpu")
    expected = squares(model, batch).item()
    assert stepbench.trace_step(model, adamw(model), batch, loss_fn=squares)(batch) == pytest.approx(expected)
