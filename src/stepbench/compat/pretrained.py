"""The internals through which transformers and timm load pretrained weights."""

import contextlib
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from stepbench.base.errors import UnsupportedError

TRANSFORMERS_LOADER, TIMM_LOADER = "transformers.modeling_utils", "timm.models._builder"


def skip_transformers_weights(make: Callable[[torch.Size, torch.dtype, Any], torch.Tensor]) -> None:
    """Make `from_pretrained` get each parameter from `make(shape, dtype, device)`, and fetch no checkpoint.

    All else runs as usual: the config, the dtype, the device map, tied weights and the generation config.
    """
    from transformers.integrations.accelerate import expand_device_map, get_device
    from transformers.utils.loading_report import LoadStateDictInfo

    loader: Any = sys.modules[TRANSFORMERS_LOADER]
    resolve, choose_quantizer = loader._get_resolved_checkpoint_files, loader.get_hf_quantizer

    def files_on_disk(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Their header gives the dtype if the config does not. Without them it is fp32, the largest."""
        offline = (kwargs.get("download_kwargs") or {}) | {"local_files_only": True}
        if kwargs.get("gguf_file"):
            raise UnsupportedError(
                "the memory of a GGUF model is not known. Measure it with `stepbench run`."
            )
        with contextlib.suppress(OSError):
            return resolve(*args, **kwargs | {"download_kwargs": offline})  # type: ignore[no-any-return]
        return None, {"dtype": "float32"}

    def no_quantizer(*args: Any, **kwargs: Any) -> Any:
        if (chosen := choose_quantizer(*args, **kwargs))[0] is not None:
            raise UnsupportedError("a quantized model cannot be estimated. Measure it with `stepbench run`.")
        return chosen

    def load(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **_: Any) -> Any:
        devices, tied = load_config.device_map, set(model.all_tied_weights_keys)
        state = model.state_dict(keep_vars=True)
        if devices:
            loader.caching_allocator_warmup(model, expand_device_map(devices, list(state)), None)
        for name, meta in state.items():
            if meta.is_meta and name not in tied:
                wide = (dtype for part, dtype in load_config.dtype_plan.items() if re.search(part, name))
                dtype = next(wide, meta.dtype) if meta.is_floating_point() else meta.dtype
                tensor: Any = make(meta.shape, dtype, get_device(devices, name, valid_torch_device=True))
                if isinstance(meta, torch.nn.Parameter):
                    tensor = torch.nn.Parameter(tensor, meta.requires_grad)
                tensor._is_hf_initialized = isinstance(meta, torch.nn.Parameter)
                owner, _dot, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, tensor)
        fields: dict[str, Any] = {name: set() for name in LoadStateDictInfo.__dataclass_fields__}
        own = {"missing_keys": tied, "error_msgs": [], "conversion_errors": {}}
        return LoadStateDictInfo(**fields | own), None

    loader._get_resolved_checkpoint_files, loader.get_hf_quantizer = files_on_disk, no_quantizer
    loader.PreTrainedModel._load_pretrained_model = staticmethod(load)


def skip_timm_weights() -> None:
    """Make `pretrained=True` keep the model's initial parameters."""
    builder: Any = sys.modules[TIMM_LOADER]
    builder.load_pretrained = builder.load_custom_pretrained = lambda *args, **kwargs: None
