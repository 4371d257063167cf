"""A transformers model on its device, with random or pretrained weights."""

import contextlib
import copy
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from stepbench.axes import attention, precision, quantize
from stepbench.base.errors import UnsupportedError, UsageError, summary
from stepbench.compat.dispatch import TorchDispatchMode
from stepbench.introspection.structure import attention_implementation
from stepbench.results.row import Variant
from stepbench.spec.adapters import ADAPTER_CONFIG
from stepbench.spec.model_spec import ModelSpec, named_base
from stepbench.spec.presets import PRESETS
from stepbench.spec.settings import Settings
from stepbench.workloads import nf4, quantization
from stepbench.workloads.deferred_weights import DeferredWeights
from stepbench.workloads.hf import decoder, tasks

_FILLS = (torch.ops.aten.normal_, torch.ops.aten.uniform_)
_OF_STORED_WEIGHTS = ("bnb_4bit_use_double_quant", "bnb_4bit_quant_storage", "llm_int8_skip_modules")


class SampleInFp32(TorchDispatchMode):
    """Fills a 16-bit tensor by sampling in fp32 and casting.

    Sampling in 16 bits can give different numbers, and every precision must start from the same weights.
    """

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.overloadpacket in _FILLS and args[0].dtype in (torch.bfloat16, torch.float16):
            in_fp32 = torch.empty_like(args[0], dtype=torch.float32)
            return args[0].copy_(func(in_fp32, *args[1:], **(kwargs or {})))
        return func(*args, **(kwargs or {}))


def construct(
    spec: ModelSpec,
    config: Any,
    task: tasks.Task,
    variant: Variant,
    settings: Settings,
    device: torch.device,
    warnings: list[str],
) -> Any:
    """Build the model with the variant's dtype, attention and quantization. Appends to `warnings`."""
    dtype, _ = precision.dtypes(variant["precision"])
    wanted = attention.implementation(variant["attention"])
    saved = quantization.take_nf4_fields(config)
    in_4_bits = nf4.settings(variant["precision"], saved) if quantize.is_quantized(variant) else None

    def with_attention(chosen: str | None) -> Any:
        options = {
            "dtype": dtype,
            "attn_implementation": chosen,
            "trust_remote_code": settings.trust_remote_code,
        }
        if settings.weights == "pretrained":
            if in_4_bits and not saved:
                with torch.random.fork_rng([]), torch.device("meta"):
                    nf4.skip_head(in_4_bits, from_config(task, copy.deepcopy(config), options))
            return _pretrained(task, spec, config, options, in_4_bits, device, warnings)
        with SampleInFp32() if dtype != torch.float32 else contextlib.nullcontext():
            if in_4_bits is None:
                with device:
                    return from_config(task, config, options).to(device)  # `torch.Tensor(n)` ignores `with`
            with DeferredWeights(device) as deferred:
                with device:
                    model = from_config(task, config, options)
                if not saved:
                    nf4.skip_head(in_4_bits, model)
                nf4.convert(model, in_4_bits, device)
                deferred.restore(model)
                return model.to(device)

    try:
        model = with_attention(wanted)
    except (ValueError, ImportError) as error:
        if "attention" not in str(error).lower() or isinstance(error, UsageError):
            raise
        # It may still be the model's own choice, which transformers applies to the parts that have it.
        model = with_attention(None) if wanted == "sdpa" and config.sub_configs else None
        if model is None or attention_implementation(model) != wanted:
            raise UnsupportedError(summary(error, 300)) from error
        if task is not tasks.TEXT_DECODER:  # a text decoder no longer has that part
            warnings.append("a part of the model has no SDPA, and ran its eager attention.")
    if attention_implementation(model) != wanted:
        raise UnsupportedError(
            f"the model has {attention_implementation(model) or 'no'} attention, not {wanted}."
        )
    return model


def from_config(task: tasks.Task, config: Any, options: dict[str, Any]) -> Any:
    if task is not tasks.TEXT_DECODER:
        return task.loader.from_config(config, **options)
    whole = tasks.vision_language_part(config)
    if own := decoder.own_class(whole):
        return own.task.loader.from_config(own.config, **options)
    return decoder.cut_out(task.loader.from_config(whole, **options))


def find_pretrained(spec: ModelSpec) -> str:
    """Return the Hub id or the folder that has the model's pretrained weights."""
    spec = named_base(spec) if spec.adapter else spec
    if spec.kind == "hub":
        return spec.location
    if spec.kind == "preset":
        if hub_id := PRESETS[spec.location].hub_id:
            return hub_id
        raise UsageError(f"the preset {spec.name} has no pretrained weights. Use --weights random.")
    folder = Path(spec.location) if spec.kind == "folder" else Path(spec.location).parent
    if (folder / ADAPTER_CONFIG).is_file():  # from_pretrained would add it, whatever --train says
        raise UsageError(
            f"--weights pretrained needs the base model in a folder without an adapter, not {folder}."
        )
    if not any(folder.glob("*.safetensors")) and not any(folder.glob("pytorch_model*.bin")):
        raise UsageError(f"--weights pretrained found no weights in {folder}. Use --weights random.")
    return str(folder)


def _pretrained(
    task: tasks.Task,
    spec: ModelSpec,
    config: Any,
    options: dict[str, Any],
    in_4_bits: Any,
    device: torch.device,
    warnings: list[str],
) -> Any:
    """Load the model onto the device. `in_4_bits` is a BitsAndBytesConfig, or None."""
    location = find_pretrained(spec)
    is_stored_in_4_bits = _is_stored_in_4_bits(location, in_4_bits)
    if task is tasks.TEXT_DECODER:
        if is_stored_in_4_bits:
            raise UnsupportedError(
                "the text decoder cannot be cut out of a quantized checkpoint. Name the unquantized one."
            )
        model, random = _load_decoder(location, tasks.vision_language_part(config), options)
    else:
        if is_stored_in_4_bits:
            config = copy.deepcopy(config)
            config.quantization_config = in_4_bits.to_dict()
        elif in_4_bits:
            options = options | {"quantization_config": in_4_bits}
        placed = {"device_map": {"": device}} if in_4_bits else {}
        model, random = _load(task.loader, location, config, options | placed)
    if random.issuperset(model.parameters()):
        raise UsageError(f"no weight in {location} fits {type(model).__name__}. Use --weights random.")
    if missing := sorted(name for name, tensor in _tensors(model).items() if tensor in random):
        warnings.append(
            f"{len(missing)} tensors are random, as the checkpoint has none that fit: {missing[0]}."
        )
    if in_4_bits and task is tasks.TEXT_DECODER:
        nf4.convert(model, in_4_bits, device)
    return model.to(device)


def _is_stored_in_4_bits(location: str, in_4_bits: Any) -> bool:
    """Whether the checkpoint's weights are quantized. Raises UnsupportedError unless the row's are alike."""
    try:
        stored = SimpleNamespace(**transformers.PreTrainedConfig.get_config_dict(location)[0])
    except OSError:  # weights without a config.json. If there are none either, loading says so
        return False
    if not getattr(stored, "quantization_config", None):
        return False
    fields = quantization.nf4_fields(stored)
    if not (fields and in_4_bits):
        raise UnsupportedError(
            f"the weights of {location} are stored quantized, unlike this row's. Name the unquantized "
            "checkpoint, or use --weights random."
        )
    theirs = nf4.settings("", fields)
    if key := next(
        (key for key in _OF_STORED_WEIGHTS if getattr(theirs, key) != getattr(in_4_bits, key)), None
    ):
        raise UnsupportedError(
            f"the weights of {location} are stored with {key}={getattr(theirs, key)}, and this row has "
            f"{getattr(in_4_bits, key)}."
        )
    return True


def _load_decoder(location: str, config: Any, options: dict[str, Any]) -> tuple[Any, set[torch.Tensor]]:
    """Load a pretrained text decoder.

    The checkpoint names its weights as in the whole model, so the whole model is loaded first, on the CPU.
    """
    own = decoder.own_class(config)
    of_whole = options | {"attn_implementation": None} if own else options
    whole, random = _load(tasks.TEXT_DECODER.loader, location, config, of_whole)
    if own is None:
        return decoder.cut_out(whole), random
    cls = getattr(transformers, own.task.offers(own.config)[0])
    found = decoder.tensors_for(cls, whole)
    state = {name: tensor.detach() for name, tensor in found.items() if tensor not in random}
    return _load(cls, None, own.config, options | {"state_dict": state})


def _load(
    loader: Any, location: str | None, config: Any, options: dict[str, Any]
) -> tuple[Any, set[torch.Tensor]]:
    """Load a pretrained model. Also returns its tensors that the checkpoint lacks, and that stayed random."""
    try:
        model, loaded = loader.from_pretrained(
            location, config=config, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    except OSError as error:
        raise UsageError(f"cannot load the weights of {location}: {summary(error, 300)}") from error
    missing = {*loaded["missing_keys"], *(entry[0] for entry in loaded["mismatched_keys"])}
    return model, {tensor for name, tensor in _tensors(model).items() if name in missing}


def _tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return model.state_dict(keep_vars=True)
