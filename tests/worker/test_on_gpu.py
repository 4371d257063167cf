"""What only a GPU can show. No test here holds a time to a target, so the GPU may be shared."""

import functools

import pytest
from helpers import ROOT, user, verdicts

import stepbench
from stepbench.report.progress import ConsoleProgress

pytestmark = pytest.mark.gpu


@pytest.fixture
def on_gpu(run):
    return functools.partial(run, device="cuda", warmup=None, steps=5)


def test_a_row_has_every_gpu_figure(on_gpu):
    results = on_gpu("gpt2", batch=8, seq=1024)
    row, memory = results.rows[0], results.rows[0].memory
    assert results.environment["start_method"] == "fork"
    assert row.variant["precision"] == "bf16-mixed"
    assert memory.peak_bytes == pytest.approx(13_311_324_672, rel=0.01)  # a plain loop's
    assert memory.peak_bytes == max(memory.by_phase.values()) <= memory.reserved_bytes < memory.process_bytes
    assert memory.by_kind["gradients"] == memory.by_kind["parameters"] == 4 * row.parameters
    phases = row.forward_ms.median + row.backward_ms.median + row.optimizer_ms.median
    assert phases == pytest.approx(row.step_ms.median, rel=0.2)
    assert row.flops_per_step == 6 * 8192 * (12 * 12 * 768**2 + 50257 * 768) + 12 * 12 * 8 * 1024**2 * 768
    assert row.mfu is None or 0 < row.mfu < 1
    assert 30 < row.power_w < 1500
    assert row.energy_j == pytest.approx(row.power_w * row.step_ms.median / 1000)
    assert row.observed["cuda_graphs"] is False


def test_a_parameter_that_ignores_the_default_device_is_moved_to_the_gpu(on_gpu):
    """Wav2Vec2 makes one with `torch.Tensor(n)`."""
    (row,) = on_gpu("hf:Wav2Vec2ForCTC", batch=2, set={"num_hidden_layers": 1, "layerdrop": 0}).rows
    assert row.status == "ok", row.reason


def test_each_sdpa_kernel_is_the_one_that_ran(on_gpu):
    kernels = ["flash", "efficient", "cudnn", "math"]
    results = on_gpu("mini-gpt2", attention=["eager", *(f"sdpa:{kernel}" for kernel in kernels)])
    assert [row.observed["attention_kernel"] for row in results.rows] == ["eager", *kernels]
    assert len({row.flops_per_step for row in results.rows}) == 1
    assert verdicts(results) == ["match"] * 5


def test_a_kernel_that_cannot_run_is_unsupported_with_torchs_reason(on_gpu):
    (row,) = on_gpu("mini-gpt2", attention="sdpa:flash", precision="fp32").rows
    assert row.status == "unsupported"
    assert "dtype" in row.reason


def test_every_precision_matches_fp32(on_gpu):
    results = on_gpu("mini-bert", precision="fp32,tf32,bf16-mixed,bf16-true,fp16-mixed")
    assert verdicts(results) == ["match"] * 5
    assert all(row.check.gradients.error > 0 for row in results.rows[1:])


def test_a_head_that_cublas_splits_over_the_vocabulary_matches_fp32(on_gpu):
    # On an H100, left to itself, this shape's backward product puts all gradients 4% off.
    rows = on_gpu("gpt2", batch=8, seq=512, precision="fp32,bf16-mixed").rows
    assert rows[1].check.verdict == "match", rows[1].check.reason


def test_optimizer_implementations_match_and_fp16_weights_go_non_finite(on_gpu):
    assert verdicts(on_gpu("mini-llama", optimizer_impl="loop,foreach,fused")) == ["match"] * 3
    assert verdicts(on_gpu("mini-llama", precision="fp16-true", optimizer_impl="foreach")) == ["non-finite"]


def test_a_planted_gradient_fault_is_a_mismatch(on_gpu):
    results = on_gpu(user("attention"), precision="fp32", set={"gradient_fault": [0, 0.05]})
    assert results.rows[1].check.verdict == "mismatch"


def test_cuda_graphs_are_seen_and_their_memory_is_counted(on_gpu):
    shape = {"batch": 16, "seq": 512, "accumulate": 2}
    eager, graphed = on_gpu("mini-llama", compile="off,reduce-overhead", fullgraph=True, **shape).rows
    assert graphed.status == "ok", graphed.log
    assert graphed.observed["cuda_graphs"] is True
    assert graphed.observed["attention_kernel"] in ("cudnn", "flash", "efficient")
    assert graphed.check.verdict == "match"
    assert graphed.compilation.cold_s > 0 and graphed.compilation.graph_breaks == 0
    # In a replay the activations look unallocated.
    assert graphed.memory.by_kind["activations"] > 0.3 * eager.memory.by_kind["activations"]
    assert graphed.memory.peak_bytes > graphed.memory.by_kind["activations"]
    assert graphed.flops_per_step == eager.flops_per_step


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_kernels_are_recognised_inside_cuda_graphs(on_gpu, kernel):
    options = {"attention": f"sdpa:{kernel}", "set": {"width": 128}, "seq": 128, "precision": "fp16-mixed"}
    (row,) = on_gpu(user("attention"), compile="reduce-overhead", **options).rows
    assert row.status == "ok", row.reason
    assert (row.observed["attention_kernel"], row.observed["cuda_graphs"]) == (kernel, True)
    assert row.processes[0].updates == 5


def test_flex_attention_runs_and_counts_the_same_flops(on_gpu):
    sdpa, flex = on_gpu("mini-llama", attention="sdpa,flex_attention").rows
    assert flex.observed["attention_kernel"] == "flex_attention", flex.reason
    assert (flex.check.verdict, flex.flops_per_step) == ("match", sdpa.flops_per_step)


def test_optim_counts_kernels_and_graphs_a_compiled_step_without_copying_gradients(on_gpu):
    results = on_gpu("mini-bert", command="optim", optimizer_impl="loop,foreach,fused,compiled")
    loop, foreach, fused, compiled = results.rows
    assert verdicts(results) == ["match"] * 4, [row.reason for row in results.rows]
    assert (
        loop.kernel_launches > 5 * loop.observed["tensors"] > foreach.kernel_launches > fused.kernel_launches
    )
    assert compiled.observed["cuda_graphs"] and compiled.kernel_launches < loop.observed["tensors"]
    assert compiled.memory.by_kind["temporaries"] < compiled.memory.by_kind["gradients"] / 2
    assert foreach.memory.by_kind["temporaries"] >= foreach.memory.by_kind["parameters"]
    assert fused.memory.by_kind["temporaries"] < 10_000
    assert results.environment["copy_gb_per_s"] > 100


@pytest.mark.parametrize("command", ["run", "optim"])
def test_apex_matches_torch(on_gpu, command):
    options = {
        "optimizer": "adamw,adam,sgd",
        "optimizer_arg": "weight_decay=0.1",
        "optimizer_impl": "loop,apex",
    }
    results = on_gpu("mini-llama", command=command, **options)
    if results.rows[1].status == "unsupported":
        pytest.skip(results.rows[1].reason)
    assert verdicts(results) == ["match"] * 6


def test_a_compiled_optimizer_trains_with_a_loss_scaler(on_gpu):
    results = on_gpu(user("attention"), precision="fp16-mixed", optimizer_impl="loop,compiled")
    assert verdicts(results) == ["match"] * 2
    assert results.rows[1].compilation.graphs and results.rows[1].processes[0].updates == 5


def test_models_of_every_source_train_under_fp16_autocast(on_gpu):
    results = on_gpu("mini-t5", "mini-clip", "timm:test_vit", precision="fp32,fp16-mixed")
    assert verdicts(results) == ["match"] * 6


def test_running_out_of_gpu_memory_is_a_row(on_gpu):
    rows = on_gpu(user("gpu_work"), set={"size": 256, "grow_gb": [4000, 0]}).rows
    assert [row.status for row in rows] == ["oom", "ok"]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("mini-llama", {"batch": 64, "seq": 1024, "padding": 0.3, "precision": "fp16-mixed"}),
        (f"{ROOT}/tests/simulator/gpu_models.py:common", {"batch": 65536, "set": "case=mse"}),
        ("mini-t5", {"batch": 32, "seq": 512, "checkpointing": "on"}),
        (
            f"{ROOT}/tests/simulator/gpu_models.py:own_autocast",
            {"precision": "fp32", "set": "device_type=cuda"},
        ),
    ],
)
def test_an_estimate_is_what_runs(on_gpu, estimate, model, options):
    results = on_gpu(model, **options)
    (real,), (row,) = results.rows, estimate(model, gpu=results.environment["device_name"], **options).rows
    assert row.variant == real.variant
    assert row.observed["attention_kernel"] == real.observed["attention_kernel"]
    assert row.memory.peak_bytes == pytest.approx(real.memory.peak_bytes, rel=0.02)


def test_a_row_that_cannot_fit_is_announced_before_it_runs(on_gpu, capsys):
    with ConsoleProgress() as listener:
        on_gpu("mini-llama", batch="2,8192", seq=1024, attention="eager", dry_run=True, listener=listener)
    (notice,) = [line for line in capsys.readouterr().err.splitlines() if "will not fit" in line]
    assert notice.startswith("batch 8192")


def test_measure_restores_state_and_a_second_user_of_the_gpu_is_noticed(on_gpu):
    import torch

    model = torch.nn.Sequential(
        torch.nn.Linear(512, 512), torch.nn.Dropout(), torch.nn.BatchNorm1d(512)
    ).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    random_state = torch.cuda.get_rng_state()
    row = stepbench.measure(
        model,
        torch.randn(64, 512),
        optimizer,
        loss_fn=lambda m, x: m(x).sum(),
        autocast=torch.float16,
        scaler=scaler,
    )
    assert (row.variant["precision"], row.variant["optimizer_impl"]) == ("fp16-mixed", "foreach")
    assert row.memory.peak_bytes > 4 * 4 * 512**2
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert torch.equal(random_state, torch.cuda.get_rng_state())
    assert not optimizer.state and scaler.get_scale() == 65536

    # This process now has a CUDA context of its own.
    assert any("another process" in text for text in on_gpu(user("linear")).rows[0].warnings)
