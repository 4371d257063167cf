"""FP8 matmuls, and the techniques on the layers of torchao and bitsandbytes."""

import collections
import copy
import functools
import gc

import bitsandbytes
import peft
import pytest
import torch
from boosting import LENGTHS, batches, classify, seeded, sgd, weights
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from training import Pair, PlainStep, build, crashed, mlp, points, ragged, squares, text, used, why_not

import stepbench
from stepbench.fast.compiler import match_linear
from stepbench.fast.config import StepConfig
from stepbench.fast.forward_backward import ForwardBackward
from stepbench.fast.kernels import dequantize, to_fp8
from stepbench.fast.ops import cross_entropy, fp8
from stepbench.fast.techniques import Techniques
from stepbench.meters.profiled_flops import counted_operators
from stepbench.meters.profiler import operator_profiler

SLOW_IN_THE_INTERPRETER = ["head", "update", "attend"]
PADDED = Float8LinearConfig(pad_inner_dim=True)


def cast_with_torch(matrix, scale, plain, transposed):
    dtype = (transposed if plain is None else plain).dtype
    cast = (matrix.float() * (1 / scale)).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    if plain is not None:
        plain.copy_(cast)
    if transposed is not None:
        transposed.zero_()[:, : len(matrix)].copy_(cast.T)


@pytest.fixture
def fp8_gpu(gpu, monkeypatch, request):
    """A device on which the layers of tiny models are wide enough for FP8."""
    monkeypatch.setattr(match_linear, "_MIN_FP8_INPUTS", 32)
    monkeypatch.setattr(match_linear, "_MIN_FP8_OUTPUTS", 16)
    if gpu.type == "cpu":
        request.getfixturevalue("quick_compiler")
        monkeypatch.setattr(to_fp8, "launch", cast_with_torch)  # Triton's interpreter rounds to FP8 wrongly
    elif torch.cuda.get_device_capability(gpu) < (8, 9):
        pytest.skip("needs a GPU with FP8")
    return gpu


@pytest.fixture
def simulated(fp8_gpu):
    """For what does not depend on the hardware."""
    if fp8_gpu.type == "cuda":
        pytest.skip("the simulated GPU covers it")
    return fp8_gpu


def quick(device):
    return SLOW_IN_THE_INTERPRETER if device.type == "cpu" else []


def error(seen, expected):
    return ((seen.double() - expected.double()).norm() / expected.double().norm()).item()


def moved_apart(models, start):
    """The largest distance between two models' tensors, relative to how far the second's has moved."""
    ours, plain = (model.state_dict() for model in models)
    moved = [
        name for name in start if not torch.equal(plain[name], start[name]) and "k_proj.bias" not in name
    ]
    return max(error(ours[name] - start[name], plain[name] - start[name]) for name in moved)


def with_torchao(model, config=PADDED):
    return convert_to_float8_training(
        model, config=config, module_filter_fn=lambda _, name: "head" not in name
    )


@pytest.mark.parametrize("dtype", [fp8.VALUES, fp8.GRADIENTS])
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True)])
def test_the_cast_kernel_fills_its_layouts_and_nothing_else(gpu, dtype, source, column_major, wanted):
    torch.manual_seed(0)
    real_sizes = [(2048, 2048, 1536), (1001, 1008, 8960)] if gpu.type == "cuda" else []
    for rows, padded, columns in [(133, 144, 80), (32, 32, 80), *real_sizes]:
        matrix = torch.randn(rows, columns, device=gpu)
        exact = matrix.sign() * 2 ** (4 * matrix).round().clamp(-4, 4)
        matrix = (matrix * 20 if gpu.type == "cuda" else exact).to(source)
        matrix, scale = matrix.T.contiguous().T if column_major else matrix, torch.tensor(0.125, device=gpu)
        results = []
        for cast in (to_fp8.launch, cast_with_torch):
            shapes = (rows, columns + 32), (columns + 32, padded)
            plain, transposed = (torch.ones(shape, device=gpu).to(dtype) for shape in shapes)
            cast(
                matrix,
                scale,
                plain[:, 16:-16] if wanted[0] else None,
                transposed[16:-16] if wanted[1] else None,
            )
            results.append([plain.float(), transposed.float()])
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [(1,), (3, 50)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_fp8_linear_computes_what_torchao_does(fp8_gpu, rows, transposed, dtype):
    torch.manual_seed(0)
    layer = nn.Linear(80, 144, device=fp8_gpu)
    theirs = with_torchao(nn.Sequential(copy.deepcopy(layer)))[0]
    if transposed:
        layer.weight = nn.Parameter(layer.weight.T.contiguous().T)
    x = torch.randn(*rows, 80, device=fp8_gpu, dtype=dtype, requires_grad=True)
    dy = torch.randn(*rows, 144, device=fp8_gpu, dtype=dtype) * 1e-4

    def results(y, owner):
        return y, *torch.autograd.grad(y, (x, owner.weight, owner.bias), dy)

    ours = results(fp8.linear(x, layer.weight, layer.bias), layer)
    for seen, expected, exact in zip(
        ours, results(theirs(x), theirs), results(layer(x.float()), layer), strict=True
    ):
        assert seen.dtype == expected.dtype
        # A tie may round the other way. Another recipe would be as far from torchao's as that is from fp32.
        assert error(seen, expected) <= 0.3 * error(expected, exact)


@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
def test_fp8_hides_no_overflow_from_a_loss_scaler(fp8_gpu, bad):
    weight = torch.ones(16, 16, device=fp8_gpu, requires_grad=True)
    y = fp8.linear(torch.ones(4, 16, device=fp8_gpu, dtype=torch.float16), weight, None)
    dy = torch.ones_like(y)
    dy[2, 3] = bad
    assert not torch.autograd.grad(y, weight, dy)[0].isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"), [("llama", {}), ("gpt2", {"accumulate": 2, "max_grad_norm": 1})]
)
def test_fp8_is_used_only_when_asked_for_and_stays_near_bf16(fp8_gpu, name, options):
    models = [build(name, fp8_gpu) for _ in range(2)]
    start, options = copy.deepcopy(models[0].state_dict()), options | {"autocast": torch.bfloat16}
    assert "fp8" not in stepbench.compile_step(models[0], sgd(models[0])).techniques
    ours = stepbench.compile_step(models[0], sgd(models[0]), fp8=True, without=quick(fp8_gpu), **options)
    plain = PlainStep(models[1], sgd(models[1]), **options)
    for seed in range(4):
        batch = text(seed, fp8_gpu, batch=3, length=13)
        torch.testing.assert_close(ours(batch), plain(batch), rtol=2e-3, atol=0)
    assert {"fp8", "graph", "direct", "overlap"} <= used(ours) and not crashed(ours), ours.explain()
    assert 0.04 < moved_apart(models, start) < 0.25  # bf16 alone is within 2%


@pytest.mark.slow
def test_torchaos_layers_keep_every_technique_on_ragged_batches(fp8_gpu):
    models = [with_torchao(build("llama", fp8_gpu).bfloat16().float()) for _ in range(2)]
    start = copy.deepcopy(models[0].state_dict())
    ours = stepbench.compile_step(models[0], sgd(models[0]), without=quick(fp8_gpu))
    plain = PlainStep(models[1], sgd(models[1]))
    for seed, lengths in enumerate([[5, 11, 3], [12, 2, 7], [6, 4, 9], [12, 5, 5]]):
        torch.testing.assert_close(
            ours(ragged(seed, lengths)), plain(ragged(seed, lengths)), rtol=2e-3, atol=0
        )
    assert {"fp8", "graph", "unpad", "merge", "direct"} <= used(ours) and not crashed(ours), ours.explain()
    assert moved_apart(models, start) < 0.3


def test_another_recipe_is_left_to_torchao(fp8_gpu):
    model = with_torchao(build("llama", fp8_gpu), Float8LinearConfig.from_recipe_name("rowwise"))
    assert "another recipe" in why_not(stepbench.compile_step(model, sgd(model)), "fp8")


def test_asking_for_fp8_without_the_hardware_warns(capfd):
    model = build("llama", "cpu")
    with pytest.warns(UserWarning, match="fp8=True has no effect: it needs an NVIDIA GPU"):
        stepbench.compile_step(model, sgd(model), fp8=True)
    with stepbench.boost(without=["compile"], fp8=True):
        classify(torch.device("cpu"))
    assert "FP8 has no effect: it needs an NVIDIA GPU" in capfd.readouterr().err


@pytest.mark.parametrize(("recipe", "asked"), [("default", False), ("emulate", True)])
def test_a_conversion_after_compile_step_is_followed(simulated, recipe, asked):
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 16))
    step = stepbench.compile_step(model, sgd(model), loss_fn=squares, fp8=asked, without=["graph"])
    with_torchao(model, Float8LinearConfig(emulate=recipe == "emulate"))
    step(torch.randn(16, 32))
    assert "fp8" in used(step) if recipe == "default" else "another recipe" in why_not(step, "fp8")


def test_text_does_not_count_as_asking_for_fp8():
    model = mlp("cpu")
    assert "fp8" not in stepbench.compile_step(model, sgd(model), fp8="no").techniques
    with stepbench.boost(fp8="no") as boost:
        assert "fp8" not in boost.results().settings
    for call in (stepbench.boost, functools.partial(stepbench.compile_step, model, sgd(model))):
        with pytest.raises(stepbench.UsageError, match="fp8: unknown value"):
            call(fp8="rowwise")


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.policy, self.value = nn.Linear(32, 48), nn.Linear(48, 64), nn.Linear(48, 16)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.policy(hidden).square().mean() + self.value(hidden).square().mean()


@pytest.fixture
def fp8_weights(simulated, monkeypatch):
    """The shapes of the weights that have been multiplied in FP8."""
    seen = []

    def cast(matrix, scale, plain, transposed):
        seen.extend([tuple(matrix.shape)] if len(matrix) > 8 else [])  # a batch has 8 rows
        cast_with_torch(matrix, scale, plain, transposed)

    monkeypatch.setattr(to_fp8, "launch", cast)
    return seen


@pytest.mark.slow
def test_boost_keeps_every_head_and_an_evaluation_out_of_fp8(fp8_weights):
    models, x = [TwoHeads(), TwoHeads()], torch.randn(8, 32)
    optimizer = sgd(*models)
    with stepbench.boost(without=["graph", "unpad", *SLOW_IN_THE_INTERPRETER], fp8=True):
        for _ in range(7):
            with torch.autocast("cpu", torch.bfloat16):
                loss = sum(model.train()(x) for model in models)
            loss.backward()
            optimizer.step()
        assert set(fp8_weights) == {(48, 32)}
        fp8_weights.clear()
        with torch.autocast("cpu", torch.bfloat16):
            models[0].eval()(x)  # without `no_grad`
        assert not fp8_weights


@pytest.mark.parametrize(
    ("width", "dtype", "without", "is_lowered"),
    [
        (32, torch.bfloat16, [], True),
        (32, torch.bfloat16, ["fp8"], False),
        (32, torch.float32, [], False),
        (24, torch.bfloat16, [], False),
    ],
)
def test_boosts_check_allows_for_fp8_only_where_it_can_run(simulated, width, dtype, without, is_lowered):
    model = nn.Linear(width, width)
    config = StepConfig(model, None, squares, simulated, None, None, None, 1, without, None, fp8=True)
    assert (fp8.VALUES in ForwardBackward(Techniques(config)).lowered_dtypes([model], {dtype})) == is_lowered


def qlora(device, checkpointing=False, quantized=True, layers=2):
    """On the CPU it has fewer adapters, since tracing them takes most of a test's time."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}
    model = build("llama", "cpu", **sizes, num_hidden_layers=layers, use_cache=False)
    for parent in model.model.layers.modules():
        for name, layer in parent.named_children():
            if quantized and type(layer) is nn.Linear:
                shape = layer.in_features, layer.out_features
                packed = bitsandbytes.nn.Linear4bit(*shape, False, torch.float32, quant_type="nf4")
                packed.load_state_dict(layer.state_dict())
                setattr(parent, name, packed)
    model.to(device).is_loaded_in_4bit = quantized
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    targets = "all-linear" if device.type == "cuda" else ["q_proj", "v_proj"]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_4_bit_layers_keep_every_technique_on_ragged_batches(fp8_gpu, checkpointing):
    layers = 2 if checkpointing or fp8_gpu.type == "cuda" else 1  # or the second would be traced anew
    pair = Pair(qlora(fp8_gpu, checkpointing, layers=layers), without=quick(fp8_gpu), tolerance=3e-3)
    pair.train(ragged(seed, row) for seed, row in enumerate([[5, 11, 3], [12, 2, 7], [6, 4, 9], [12, 5, 5]]))
    assert {"graph", "unpad", "compile", "merge", "direct"} <= pair.used, pair.ours.explain()
    assert "head" in pair.used or fp8_gpu.type == "cpu"
    assert ("overlap" in pair.used) != checkpointing
    assert ("dequantize" in pair.used) == (fp8_gpu.type == "cuda"), pair.ours.explain()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("shape", "block_size"), [((24, 200), 64), ((3, 2048), 256)])
def test_nf4_is_unpacked_to_the_bits_that_bitsandbytes_gives(gpu, dtype, shape, block_size):
    if dtype == torch.bfloat16 and gpu.type == "cpu":
        pytest.skip("Triton's interpreter rounds to bf16 wrongly")
    functional, weight = bitsandbytes.functional, torch.randn(shape, dtype=dtype, device=gpu)
    packed, state = functional.quantize_4bit(weight, blocksize=block_size, quant_type="nf4")
    out = torch.full_like(weight, torch.nan)
    assert dequantize.supports(packed, state.absmax, out)
    assert not dequantize.supports(packed[1:], state.absmax, out)
    dequantize.launch(packed, state.absmax, state.code, block_size, out)
    assert torch.equal(out, functional.dequantize_4bit(packed, state))


def test_graphs_do_not_keep_the_embeddings_of_lora_with_checkpointing(gpu):
    """transformers makes them leaves, so that they get a gradient."""

    def leaves():
        gc.collect()
        return [t for t in gc.get_objects() if type(t) is torch.Tensor and t.is_leaf and t.requires_grad]

    before, model = len(leaves()), qlora(gpu, checkpointing=True, quantized=False)
    step = stepbench.compile_step(model, sgd(model), without=["compile", *SLOW_IN_THE_INTERPRETER])
    for seed in range(2):
        step(text(seed, gpu))
    assert step.techniques["graph"]["used"] and len(leaves()) == before


def test_new_scales_of_a_4_bit_weight_are_noticed_and_eager_attention_keeps_its_buckets(simulated):
    model = qlora(simulated)
    model.base_model.model.set_attn_implementation("eager")
    pair = Pair(model, without=[*SLOW_IN_THE_INTERPRETER, "compile"])
    pair.train(ragged(seed, [5, 9 + seed]) for seed in range(2))
    for one in pair.models:
        weight = one.base_model.model.model.layers[0].mlp.down_proj.weight
        weight.quant_state = copy.deepcopy(weight.quant_state)
        weight.quant_state.offset += 1
    pair(ragged(2, [5, 9]))
    assert {"graph", "unpad"} <= pair.used, pair.ours.explain()


def test_the_warm_up_does_not_lose_the_scales_of_8_bit_layers(simulated):
    """Their first call moves the scales from the weight to the layer."""
    losses = []
    for make_step in (
        functools.partial(stepbench.compile_step, without=["compile", *SLOW_IN_THE_INTERPRETER]),
        PlainStep,
    ):
        torch.manual_seed(0)
        model = mlp(simulated, bitsandbytes.nn.Linear8bitLt(10, 10, has_fp16_weights=False))
        assert model[1].weight.dtype == torch.int8
        step = make_step(model, sgd(model), loss_fn=squares)
        losses.append([step(points(seed, simulated)) for seed in range(3)])
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("recipe", ["qlora", "torchao"])
def test_a_profile_has_the_flops_of_plain_layers_and_none_for_recomputation(fp8_gpu, recipe):
    def flops_by_dtype(model):
        with operator_profiler() as profile:
            model(**text(0, fp8_gpu)).loss.backward()
        found = collections.Counter()
        for operator in list(counted_operators(profile.kineto_results.events())):
            found[operator.dtype] += operator.flops
        return found

    if recipe == "qlora":
        plain, changed = qlora(fp8_gpu, quantized=False), qlora(fp8_gpu, checkpointing=True)
        changed.disable_input_require_grads()
    else:
        plain, changed = (build("llama", fp8_gpu, use_cache=False) for _ in range(2))
        with_torchao(changed).gradient_checkpointing_enable({"use_reentrant": False})
    expected, seen = flops_by_dtype(plain), flops_by_dtype(changed)
    assert seen.total() == expected.total() and (seen["fp8"] > seen["fp32"]) == (recipe == "torchao")


def script(model, device, autocast=False):
    optimizer, losses = sgd(model), []
    one_width = [[12, *row[1:]] for row in LENGTHS[:6]]  # so that blocks are traced once
    for batch in batches(device, LENGTHS * 2 if device.type == "cuda" else one_width):
        with torch.autocast(device.type, torch.bfloat16, autocast):
            outputs = model(**batch)
        outputs.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(outputs.loss.item())
    return losses, weights(model)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_under_boost_the_head_saves_memory_if_the_model_is_checkpointed(
    simulated, monkeypatch, checkpointing
):
    seen, chunk_rows = set(), cross_entropy._chunk_rows

    def noting(*args, **kwargs):
        seen.add(kwargs["saves_memory"])
        return chunk_rows(*args, **kwargs)

    monkeypatch.setattr(cross_entropy, "_chunk_rows", noting)
    with stepbench.boost(without=["compile", "unpad"]):
        script(qlora(simulated, checkpointing, layers=1), simulated)
    assert seen == {checkpointing}


@pytest.mark.slow
@pytest.mark.parametrize("without", [[], ["graph", "unpad", "head"]], ids=["whole", "by blocks"])
@pytest.mark.parametrize("recipe", ["qlora", "torchao", "torchao in fp32", "asked"])
def test_boost_checks_and_uses_low_precision_layers(fp8_gpu, quick_compiler, recipe, without):
    def train():
        if recipe == "qlora":
            return script(qlora(fp8_gpu, checkpointing=True), fp8_gpu)
        model = build("llama", fp8_gpu, use_cache=False)
        return script(model if recipe == "asked" else with_torchao(model), fp8_gpu, "fp32" not in recipe)

    if recipe == "torchao" and fp8_gpu.type == "cpu":
        pytest.skip("fp32 covers it on the simulated GPU")
    expected = seeded(train)[0]
    with stepbench.boost(without=[*without, *quick(fp8_gpu)], fp8=recipe == "asked") as boost:
        seen = seeded(train)[0]
    (row,) = boost.results().rows
    wanted = {"compile", *([] if recipe == "qlora" else ["fp8"]), *([] if without else ["graph", "unpad"])}
    if "fp32" in recipe and "the check failed" in row.observed["left_out"].get("fp8", ""):
        assert fp8_gpu.type == "cuda"  # where one value that rounds the other way in FP8 is enough for that
        wanted = {"compile"}
    assert wanted <= set(row.observed["techniques"]) and row.check.verdict == "match", row.observed
    if recipe == "qlora":
        assert row.parameters == sum(param.numel() for param in qlora(fp8_gpu, quantized=False).parameters())
    tolerance = 1e-4 if recipe == "qlora" else 5e-3
    torch.testing.assert_close(seen, expected, rtol=tolerance, atol=tolerance)
