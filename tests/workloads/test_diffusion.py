"""diffusers models: their inputs and loss against diffusers' own parts, and the axes on them."""

import json

import pytest
import torch
from helpers import verdicts
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional

import stepbench
from stepbench import workloads
from stepbench.base.errors import UnsupportedError, UsageError
from stepbench.spec.model_spec import parse_model
from stepbench.spec.presets import PRESETS
from stepbench.spec.settings import Settings
from stepbench.workloads.diffusion.families import FAMILIES
from stepbench.workloads.diffusion.weights import from_config

diffusers = pytest.importorskip("diffusers")

UNET, DIT = PRESETS["mini-unet"].config, PRESETS["mini-dit"].config
SDXL = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8}
SDXL |= {"projection_class_embeddings_input_dim": 80, "use_linear_projection": True}


def save(folder, name, **fields):
    folder.mkdir(exist_ok=True)
    file = "scheduler_config.json" if name.endswith("Scheduler") else "config.json"
    (folder / file).write_text(json.dumps({"_class_name": name, **fields}))
    return folder


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """A pipeline like Stable Diffusion 2, as diffusers saves it. Its VAE halves an image's side."""
    import transformers

    text = transformers.CLIPTextConfig(
        hidden_size=64, intermediate_size=8, num_hidden_layers=1, vocab_size=8, max_position_embeddings=11
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(32, 32),
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
    )
    scheduler = diffusers.DDIMScheduler(
        prediction_type="v_prediction", beta_schedule="scaled_linear", steps_offset=1, clip_sample=False
    )
    unet, folder = diffusers.UNet2DConditionModel(**UNET), tmp_path_factory.mktemp("pipeline")
    parts = (vae, transformers.CLIPTextModel(text), None, unet, scheduler, None, None)
    diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False).save_pretrained(folder)
    return folder


def build(model, **options):
    return stepbench.build(str(model), device="cpu", **options)[:3]


def latents_and_noise(shape):
    generator = torch.Generator().manual_seed(Settings().seed)
    return [torch.randn(shape, generator=generator) for _ in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("within", ["", "model_index.json", "unet", "unet/config.json"])
def test_a_pipeline_gives_the_loss_of_a_plain_diffusers_loop(pipeline, within):
    model, batch, loss_fn = build(pipeline / within, weights="pretrained")
    assert batch["encoder_hidden_states"].shape == (4, 11, 64)

    unet = diffusers.UNet2DConditionModel.from_pretrained(pipeline, subfolder="unet")
    scheduler = diffusers.DDPMScheduler.from_pretrained(pipeline, subfolder="scheduler")
    latents, noise = latents_and_noise((4, 4, 16, 16))
    noisy = scheduler.add_noise(latents, noise, batch["timestep"])
    output = unet(noisy, batch["timestep"], batch["encoder_hidden_states"]).sample
    expected = functional.mse_loss(output, scheduler.get_velocity(latents, noise, batch["timestep"]))
    torch.testing.assert_close(loss_fn(model, batch), expected)
    assert build(pipeline / within, image_size=48)[1]["sample"].shape == (4, 4, 24, 24)


def test_a_learned_variance_is_trained_by_the_kl_divergence():
    model, batch, loss_fn = build("mini-dit")
    model.eval()  # in train mode it drops labels at random
    scheduler, (latents, noise) = diffusers.DDPMScheduler(), latents_and_noise((4, 4, 16, 16))
    timestep = batch["timestep"]
    noisy = scheduler.add_noise(latents, noise, timestep)
    prediction, share = model(noisy, timestep, batch["class_labels"]).sample.chunk(2, dim=1)

    alpha_bars = scheduler.alphas_cumprod.double().view(-1, 1, 1, 1)
    now, before, share = alpha_bars[timestep], alpha_bars[timestep - 1], (share + 1) / 2
    beta = 1 - now / before
    posterior = beta * (1 - before) / (1 - now)

    def previous_step(epsilon, variance):
        mean = (noisy - beta / (1 - now).sqrt() * epsilon) / (1 - beta).sqrt()
        return torch.distributions.Normal(mean, variance.sqrt())

    learned = previous_step(prediction.detach(), beta**share * posterior ** (1 - share))
    bits = torch.distributions.kl_divergence(previous_step(noise, posterior), learned).mean() / 0.69314718
    expected, loss = functional.mse_loss(prediction, noise) + bits.float(), loss_fn(model, batch)
    torch.testing.assert_close(loss, expected)
    weight = model.proj_out_2.weight
    torch.testing.assert_close(torch.autograd.grad(loss, weight), torch.autograd.grad(expected, weight))


def small(name):
    """Return a --set that shrinks the default config. Head dims stay, since rotary axes sum to them."""
    from stepbench.workloads.diffusion.config import arguments

    own = arguments(getattr(diffusers, name))
    if "UNet" in name:
        kind = "3D" if "3D" in name else "2D"
        blocks = {"down_block_types": [f"DownBlock{kind}"] * 2, "up_block_types": [f"UpBlock{kind}"] * 2}
        sizes = {**UNET, **SDXL, **blocks, "norm_num_groups": 32, "attention_head_dim": 8}
    else:
        width = 2 * own.get("attention_head_dim", 96)
        sizes = {key: 2 for key in own if key.endswith(("_layers", "_heads")) and isinstance(own[key], int)}
        sizes |= dict.fromkeys(("joint_attention_dim", "caption_channels", "text_dim", "text_embed_dim"), 32)
        sizes |= dict.fromkeys(("ffn_dim", "approximator_hidden_dim", "pooled_projection_dim"), 32)
        sizes |= dict.fromkeys(("cross_attention_dim", "caption_projection_dim", "hidden_size"), width)
        sizes |= {"cross_attention_head_dim": width // 2, "use_rotary_positional_embeddings": True}
        sizes |= {"attention_head_dim": 24, "cross_attention_dim": 48} if "PixArt" in name else {}
    chosen = {key: value for key, value in sizes.items() if key in own}
    return chosen | ({"num_frames": 9} if FAMILIES[name].num_frames else {})


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Using a target size")
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_gets_all_its_conditions(name):
    side = 4 * FAMILIES[name].vae_scale_factor
    model, batch, loss_fn = build(f"diffusers:{name}", set=small(name), image_size=side, batch=2)
    loss = loss_fn(model, batch)
    loss.backward()
    assert 0.1 < loss < 100
    unused = [name for name, param in model.named_parameters() if param.grad is None]
    assert [name for name in unused if "blocks" not in name] == []  # a last block's text output is unused


def test_flux_gets_the_tokens_that_its_pipeline_packs():
    name = "FluxTransformer2DModel"
    _, batch, _ = build(f"diffusers:{name}", set=small(name), image_size=64, batch=2, seq=5)
    pipe, (latents, noise) = diffusers.FluxPipeline, latents_and_noise((2, 16, 8, 8))
    sigma = batch["timestep"].view(2, 1, 1, 1)
    noisy = pipe._pack_latents((1 - sigma) * latents + sigma * noise, 2, 16, 8, 8)
    torch.testing.assert_close(batch["hidden_states"], noisy)
    torch.testing.assert_close(batch["target"], pipe._pack_latents(noise - latents, 2, 16, 8, 8))
    assert torch.equal(batch["img_ids"], pipe._prepare_latent_image_ids(2, 4, 4, "cpu", torch.float32))


def test_inpainting_has_input_channels_that_are_not_denoised():
    model, batch, loss_fn = build("mini-unet", set={"in_channels": 9}, padding=0.5, seq=8)
    assert (batch["sample"].shape[1], batch["target"].shape[1]) == (9, 4)
    assert batch["encoder_attention_mask"].sum(1).tolist() == [4] * 4
    assert loss_fn(model, batch).isfinite()


@pytest.mark.parametrize("vae", ["AutoencoderDC", "AutoencoderKLWan", "AutoencoderKLLTXVideo"])
def test_a_vaes_config_gives_its_scale(tmp_path, vae):
    with torch.device("meta"):
        model = getattr(diffusers, vae)()
    model.save_config(tmp_path / "vae")
    save(tmp_path / "transformer", "Transformer2DModel", **DIT, norm_type="ada_norm_zero")  # as DiT-XL's is
    index = {"transformer": ["diffusers", "Transformer2DModel"], "vae": ["diffusers", vae]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    spec = parse_model(str(tmp_path))
    defaults = workloads.source(spec).describe(spec, {}, Settings(), fed=True).defaults
    assert defaults == {"batch": 4, "image_size": 16 * model.spatial_compression_ratio}


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        ("diffusers:AutoencoderKL", {}, UsageError, "no denoiser: AutoencoderKL takes no timestep"),
        ("diffusers:DDPMScheduler", {}, UsageError, "is not a model"),
        ("diffusers:Unet2DModel", {}, UsageError, "Did you mean 'UNet2DModel'"),
        ("diffusers:UNet1DModel", {}, UnsupportedError, r"cannot make inputs(?s:.*)def build"),
        (
            "mini-unet",
            {"set": {"class_embed_type": "identity"}},
            UnsupportedError,
            "class_embed_type=identity",
        ),
        ("mini-unet", {"set": {"prediction_type": "noise"}}, UsageError, "unknown prediction_type"),
        ("mini-unet", {"attention": "flex_attention"}, UnsupportedError, "eager or one of the sdpa"),
        (
            "mini-dit",
            {"image_size": 72},
            UnsupportedError,
            "in pixels, and this model needs a multiple of 16",
        ),
        ("mini-dit", {"weights": "pretrained"}, UsageError, "no pretrained weights"),
    ],
)
def test_what_cannot_be_built_says_why(model, options, error, message):
    with pytest.raises(error, match=message):
        build(model, **options)


def test_eager_attention_is_refused_where_it_would_compute_something_else():
    name = "SD3Transformer2DModel"
    with pytest.raises(UnsupportedError, match="no eager form of this model's JointAttnProcessor2_0"):
        build(f"diffusers:{name}", set=small(name), attention="eager")


@pytest.mark.slow
def test_nf4_quantizes_what_from_pretrained_does(pipeline, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    # diffusers insists on a GPU, though bitsandbytes runs on a CPU too.
    quantizer = "diffusers.quantizers.bitsandbytes.BnB4BitDiffusersQuantizer"
    monkeypatch.setattr(f"{quantizer}.validate_environment", lambda *args, **kwargs: None)
    monkeypatch.setattr(f"{quantizer}.update_device_map", lambda *args: {"": "cpu"})
    config = diffusers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    theirs = diffusers.UNet2DConditionModel.from_pretrained(
        pipeline / "unet", quantization_config=config, torch_dtype=torch.float32
    )
    theirs.save_pretrained(tmp_path)

    def tensors(model):
        named = ((name.removeprefix("base_model.model."), param) for name, param in model.named_parameters())
        return {name.replace(".base_layer", ""): param.data for name, param in named if "lora_" not in name}

    for folder, options in ((pipeline, {"quantize": "nf4"}), (tmp_path, {})):
        options |= {"train": "lora:4", "precision": "fp32"}
        torch.testing.assert_close(
            tensors(build(folder, weights="pretrained", **options)[0]), tensors(theirs)
        )
        model, batch, loss_fn = build(folder, **options)
        assert {name: (x.shape, x.dtype) for name, x in tensors(model).items()} == {
            name: (x.shape, x.dtype) for name, x in tensors(theirs).items()
        }
        assert loss_fn(model, batch).isfinite()


@pytest.mark.slow
def test_the_axes_apply_to_a_unet(run, pipeline):
    results = run(str(pipeline), batch=2, attention=["eager", "sdpa"], checkpointing=["off", "on"])
    assert verdicts(results) == ["match"] * 4
    plain, checkpointed, sdpa, _ = results.rows
    assert (plain.observed["attention_kernel"], sdpa.observed["attention_kernel"]) == ("eager", "flash")
    assert checkpointed.observed["checkpointed"]["switch"] == "enable_gradient_checkpointing"
    assert checkpointed.memory.peak_bytes < plain.memory.peak_bytes
    assert len({row.flops_per_step for row in results.rows}) == 1
    assert (plain.variant["image_size"], plain.samples_per_step, plain.tokens_per_step) == (32, 2, None)
    assert plain.observed["denoising"]["prediction_type"] == "v_prediction"


@pytest.mark.slow
def test_lora_adapts_diffusers_usual_modules_and_precisions_agree(run):
    results = run("mini-dit", batch=2, train="lora:4", precision=["fp32", "bf16-true"])
    assert verdicts(results) == ["match"] * 2
    assert results.rows[0].observed["lora_targets"] == ["to_k", "to_out.0", "to_q", "to_v"]


@pytest.mark.slow
def test_a_dit_is_sharded_although_its_output_layer_uses_its_first_block(run):
    (row,) = run("mini-dit", batch=2, parallel="fsdp", world_size=2).rows
    assert (row.check.verdict, row.observed["sharded_blocks"]) == ("match", 1)


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["mini-unet", "mini-dit"])
def test_a_denoiser_trains_on_a_gpu(run, model):
    results = run(
        model, device="cuda", warmup=None, attention=["eager", "sdpa:flash"], compile=["off", "cudagraph"]
    )
    assert [row.reason for row in results.rows] == [None] * 4
    assert verdicts(results) == ["match"] * 4
    eager = [row for row in results.rows if row.variant["compile"] == "off"]
    assert [row.observed["attention_kernel"] for row in eager] == ["eager", "flash"]
    assert all(row.mfu is None or 0 < row.mfu < 1 for row in results.rows)


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "batch"), [("sd-1.5", 4), ("dit-xl", 16)])
def test_a_denoisers_peak_is_predicted(run, estimate, model, batch):
    results = run(model, batch=batch, device="cuda", warmup=None)
    (measured,) = results.rows
    (estimated,) = estimate(model, batch=batch, gpu=results.environment["device_name"]).rows
    assert estimated.observed["attention_kernel"] == measured.observed["attention_kernel"]
    assert estimated.memory.peak_bytes == pytest.approx(measured.memory.peak_bytes, rel=0.02)


def test_each_fp32_weight_is_freed_as_it_is_cast():
    originals, alive = [], []

    class Casts(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.to and args[0].ndim == 4 and args[1:] == (torch.bfloat16,):
                alive.append(sum(not storage.expired() for storage in originals))
                originals.append(StorageWeakRef(args[0].untyped_storage()))
            return func(*args, **(kwargs or {}))

    preset = PRESETS["mini-unet"]
    with Casts():
        from_config(
            getattr(diffusers, preset.architecture), preset.config, torch.device("cpu"), torch.bfloat16
        )
    assert len(alive) > 10 and not any(alive)


@pytest.mark.slow
def test_a_config_whose_samples_are_not_square_gets_the_side_with_as_many_pixels(run, tmp_path):
    folder = save(tmp_path / "unet", "UNet2DConditionModel", **UNET | {"sample_size": [8, 32]})
    (row,) = run(str(folder), batch=1, phases="no-grad").rows
    assert any("are 8 × 32" in text and "--image-size near 128" in text for text in row.warnings)
