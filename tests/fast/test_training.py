"""compile_step trains as a plain loop does."""

import copy
import math
import warnings

import peft
import pytest
import torch
from training import Pair, adamw, build, detail, mlp, points, squares, text, used

import stepbench
from stepbench.fast.compiler.regions import choose_regions

pytestmark = pytest.mark.usefixtures("quick_compiler")
IN_FP32 = {"graph", "masks", "compile", "merge", "head", "direct", "overlap", "update"}
QUICK = ["compile"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5", "gemma2", "opt"])
def test_architectures_train_the_same_with_every_technique(gpu, name):
    if name == "opt" and gpu.type == "cpu":
        pytest.skip("a simulated GPU cannot tell LayerDrop's draws from its own")
    pair = Pair(build(name, gpu)).train(text(seed, gpu) for seed in range(3))
    one_qkv = {"merge"} if name == "gpt2" else set()
    assert pair.used == IN_FP32 - one_qkv, pair.ours.explain()
    kinds_of_block = 2 if name == "t5" else 1
    assert f"{kinds_of_block} compiled graph" in detail(pair.ours, "compile")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_layers_are_merged_under_autocast_with_a_loss_scaler(gpu, name):
    scaler = torch.amp.GradScaler(gpu.type, init_scale=2.0**21, growth_interval=3)
    pair = Pair(build(name, gpu), autocast=torch.float16, scaler=scaler, max_grad_norm=0.5, tolerance=0.05)
    scales = []
    for seed in range(7):
        pair(text(seed, gpu))
        scales.append(scaler.get_scale())
        assert scales[-1] == pair.plain.scaler.get_scale()
    pair.assert_same_weights()
    assert min(scales) < 2**21, "no update was skipped"
    assert pair.used == IN_FP32 - {"update"} | {"attend"}, pair.ours.explain()


@pytest.mark.slow
@pytest.mark.parametrize(("accumulate", "calls", "also"), [(1, 3, {"attend", "fuse"}), (2, 4, {"attend"})])
def test_the_update_reads_narrow_gradients(gpu, accumulate, calls, also):
    pair = Pair(build("bert", gpu), autocast=torch.float16, tolerance=0.05, accumulate=accumulate)
    assert pair.train(text(seed, gpu) for seed in range(calls)).used == IN_FP32 | also


@pytest.mark.slow
def test_two_hundred_steps_follow_one_cycle_over_several_groups(gpu):
    def grouped(model):
        first, last = model[0].parameters(), model[-1].parameters()
        return torch.optim.AdamW([{"params": first, "weight_decay": 0.3}, {"params": last, "eps": 1e-3}])

    pair = Pair(mlp(gpu), grouped, QUICK, loss_fn=squares)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(one, [1e-3, 4e-3], 200) for one in pair.optimizers]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*lr_scheduler.step.*")
        for seed in range(200):
            pair(points(seed, gpu))
            for scheduler in schedulers:
                scheduler.step()
    pair.assert_same_weights()
    assert "update" in pair.used


@pytest.mark.parametrize(
    ("make", "in_graph"),
    [
        (lambda w, _: torch.optim.Adam(w, 1e-2, (0.0, 0.9), weight_decay=0.1), True),
        (lambda w, device: torch.optim.AdamW(w, torch.tensor(1e-2, device=device), fused=True), True),
        (lambda w, _: torch.optim.AdamW(w, 1e-2, amsgrad=True), False),
        (lambda w, _: torch.optim.SGD(w, 0.1, 0.9, nesterov=True), False),
        (lambda w, _: type("Mine", (torch.optim.AdamW,), {})(w, 1e-2), False),
    ],
)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_optimizers_and_their_state_stay_the_users(gpu, make, in_graph, accumulate):
    options = {"loss_fn": squares, "accumulate": accumulate}
    pair = Pair(mlp(gpu), lambda model: make(model.parameters(), gpu), QUICK, **options)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(one, 0.5) for one in pair.optimizers]
    for seed in range(4 * accumulate):
        pair(points(seed, gpu))
        for scheduler in schedulers if pair.ours.updated else ():
            scheduler.step()
    pair.assert_same_weights()
    assert ("update" in pair.used) == in_graph and "graph" in pair.used
    ours, plain = (optimizer.state_dict() for optimizer in pair.optimizers)
    torch.testing.assert_close(ours["state"], plain["state"], rtol=1e-4, atol=1e-7)
    assert ours["param_groups"] == plain["param_groups"]


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "accumulate"), [(0.1, 1), (math.inf, 1), (0.1, 3)])
def test_clipping_and_accumulation_over_two_shapes(gpu, limit, accumulate):
    options = {"max_grad_norm": limit, "accumulate": accumulate, "loss_fn": lambda m, batch: m(**batch).loss}
    pair = Pair(build("gpt2", gpu), without=QUICK, **options)
    for call in range(1, 7):
        pair(text(call, gpu, batch=1 + call % 2))
        assert pair.ours.updated == (call % accumulate == 0)
        if pair.ours.updated:
            torch.testing.assert_close(pair.ours.grad_norm, pair.plain.grad_norm, rtol=1e-4, atol=0)
    pair.assert_same_weights()
    assert "2 kept" in detail(pair.ours, "graph") and "update" in pair.used


@pytest.mark.slow
@pytest.mark.parametrize("unpad", [False, True])
def test_lora_with_padded_batches_of_many_lengths_compiles_once_more_unless_unpadded(gpu, unpad):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    pair = Pair(peft.get_peft_model(build("llama", gpu), config), without=[] if unpad else ["unpad"])
    pair.train(text(length, gpu, length=length, padded=2) for length in (8, 6, 7, 9, 8))
    assert pair.used == IN_FP32 | ({"unpad"} if unpad else set()), pair.ours.explain()
    # Two for each compilation, since the first block's input needs no gradient.
    assert f"{2 if unpad else 4} compiled graphs" in detail(pair.ours, "compile")


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(gpu, reentrant):
    model = build("llama", gpu)
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
    pair = Pair(model).train(text(seed, gpu) for seed in range(3))
    assert {"compile", "head"} <= pair.used, pair.ours.explain()


def test_overlap_follows_checkpointing_that_is_switched_during_training(gpu):
    pair = Pair(build("llama", gpu, use_cache=False), without=["compile"])
    for seed, checkpointed in enumerate([False, True, False]):
        for model in pair.models:
            model.gradient_checkpointing_enable() if checkpointed else model.gradient_checkpointing_disable()
        pair(text(seed, gpu))
        assert ("overlap" in pair.used) != checkpointed, pair.ours.explain()
    pair.assert_same_weights()


def test_batch_norm_sees_each_batch_once(gpu):
    pair = Pair(mlp(gpu, torch.nn.BatchNorm1d(10)), loss_fn=squares)
    pair.train(points(seed, gpu, batch=4 + seed // 2) for seed in range(4))
    assert pair.models[0][1].num_batches_tracked == 4
    assert "the whole model" in detail(pair.ours, "compile") and "graph" in pair.used


def test_a_weight_that_the_forward_pass_writes_to_is_written_once_a_call(gpu):
    def shrinking(model, x):
        model[0].bias.data.mul_(0.5)
        return squares(model, x)

    assert "graph" in Pair(mlp(gpu), without=QUICK, loss_fn=shrinking).train([points(0, gpu)] * 3).used


@pytest.mark.parametrize("without", [(), QUICK])
def test_dropout_is_fresh_in_every_step_and_follows_the_seed(gpu, without):
    model = mlp(gpu, torch.nn.Dropout(0.5))
    step = stepbench.compile_step(model, adamw(model, lr=0.0), loss_fn=squares, without=without)
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append([step(points(0, gpu)).item() for _ in range(4)])
    assert len(set(runs[0])) == 4 and runs[0] == runs[1] and "graph" in used(step)


def test_results_outlast_the_next_call(gpu):
    def with_outputs(model, x):
        return squares(model, x), {"largest": model(x).max()}

    pair = Pair(mlp(gpu), without=QUICK, loss_fn=with_outputs, max_grad_norm=1.0)
    ours, plain = [], []
    for seed in range(3):
        loss = pair(points(seed, gpu))
        ours.append((loss, pair.ours.extras, pair.ours.grad_norm))
        plain.append((loss.clone(), pair.plain.extras, pair.plain.grad_norm))
    torch.testing.assert_close(ours, plain)
    assert not ours[0][1]["largest"].requires_grad


@pytest.mark.slow
def test_evaluating_saving_and_loading_between_steps(gpu, tmp_path):
    pair = Pair(build("gpt2", gpu))
    attributes = [set(vars(module)) for module in pair.models[0].modules()]
    pair(text(0, gpu))
    saved = copy.deepcopy((pair.models[0].state_dict(), pair.optimizers[0].state_dict()))
    pair(text(1, gpu))

    pair.models[0].save_pretrained(tmp_path)
    loaded = type(pair.models[0]).from_pretrained(tmp_path).to(gpu)
    with torch.no_grad():
        logits = [model.eval()(**text(9, gpu)).logits for model in (pair.models[0], loaded)]
    assert type(logits[0]) is torch.Tensor and torch.equal(*logits)
    pair.models[0].train()
    pair(text(2, gpu))

    for model, optimizer in zip(pair.models, pair.optimizers, strict=True):
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(copy.deepcopy(saved[1]))
    pair(text(3, gpu))
    for model in pair.models:
        model.transformer.h[0].mlp.c_fc.weight.data.mul_(3)  # which no version counter sees
    pair.train([text(4, gpu)])
    assert pair.used == IN_FP32 - {"merge"}
    assert attributes == [set(vars(module)) for module in pair.models[0].modules()]
    assert all(weight.grad is None for weight in pair.models[0].parameters())


def test_freezing_and_unfreezing_between_steps(gpu):
    pair = Pair(mlp(gpu), loss_fn=squares)
    for seed, trained in enumerate([False, False, True, True, False]):
        for model in pair.models:
            model[0].requires_grad_(trained)
        pair(points(seed, gpu))
    pair.assert_same_weights()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_weights_of_another_optimizer_get_their_gradients(gpu, accumulate):
    pair = Pair(mlp(gpu), lambda model: adamw(model[0]), loss_fn=squares, accumulate=accumulate)
    assert "update" in pair.train(points(seed, gpu) for seed in range(3 * accumulate)).used
    torch.testing.assert_close(*(model[-1].weight.grad for model in pair.models))


def test_a_layer_that_runs_twice_is_updated_once(gpu):
    shared = torch.nn.Linear(10, 10)
    pair = Pair(mlp(gpu, shared, torch.nn.ReLU(inplace=True), shared), loss_fn=squares)
    assert {"overlap", "update"} <= pair.train(points(seed, gpu) for seed in range(3)).used


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_large_and_odd_tensors_are_updated_as_fused_adamw_does(gpu, dtype, accumulate):
    if dtype == torch.bfloat16 and gpu.type == "cpu":
        pytest.skip("Triton's interpreter rounds bf16 towards zero")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 3), torch.nn.Flatten(), torch.nn.Linear(80, 111))
    model = model.to(gpu, dtype, memory_format=torch.channels_last)
    tolerance = 1e-4 if dtype == torch.float32 else 0.02
    pair = Pair(
        model,
        lambda m: adamw(m, fused=True),
        QUICK,
        tolerance,
        loss_fn=lambda m, x: m(x).float().square().sum(),
        accumulate=accumulate,
    )
    assert "update" in pair.train(torch.randn(4, 3, 6, 6).to(gpu, dtype) for _ in range(3)).used


def test_a_unet_is_compiled_by_its_innermost_blocks_and_a_resnet_whole():
    diffusers, timm = pytest.importorskip("diffusers"), pytest.importorskip("timm")
    with torch.device("meta"):
        unet, resnet = diffusers.UNet2DConditionModel(), timm.create_model("resnet50")
    assert {type(part).__name__ for part in choose_regions(unet)} == {
        "ResnetBlock2D",
        "BasicTransformerBlock",
    }
    assert choose_regions(resnet) == [resnet]
