"""Private parts of transformers. Importing this module does not import transformers."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

ATTENTION_KEY = "_attn_implementation"  # the config field that names the attention implementation
EXPERTS_KEY = "_experts_implementation"  # the same for the matmuls of a mixture of experts
# The functions that decide what SDPA is given, each by its module and name. With these answers, it always
# gets a mask, and it gets grouped keys and values as they are.
MASK_SHORTCUTS = (
    ("transformers.masking_utils", "_ignore_causal_mask_sdpa", False),
    ("transformers.masking_utils", "_ignore_bidirectional_mask_sdpa", False),
    ("transformers.masking_utils", "is_tracing", True),
    ("transformers.integrations.sdpa_attention", "use_gqa_in_sdpa", True),
)
_COLLECTING = "transformers.utils.output_capturing"


def model_from_config(cls: Any, config: Any, dtype: Any) -> Any:
    """Build exactly this model class with random weights. Only the Auto classes have a public way."""
    return cls._from_config(config, dtype=dtype)


def decode_special_floats(fields: dict[str, Any]) -> dict[str, Any]:
    """Restore the infinities and NaNs of a config.json, which transformers saves as JSON objects."""
    from transformers import PreTrainedConfig

    return dict(PreTrainedConfig._decode_special_floats(fields))


def is_experts(module: Any) -> bool:
    """Whether the module holds a mixture's experts, behind the interface that their kernels share."""
    return hasattr(module, "is_transposed") and hasattr(getattr(module, "config", None), EXPERTS_KEY)


def has_collecting_hooks(module: Any) -> bool:
    """Whether a model has put hooks into this module to collect outputs, as `output_router_logits` does."""
    hooks = (hook for part in module.modules() for hook in part._forward_hooks.values())
    return any(getattr(hook, "__module__", None) == _COLLECTING for hook in hooks)


def collected_outputs() -> dict[str, list[Any]] | None:
    """The lists that those hooks append to, by key. None if no model is running."""
    return sys.modules[_COLLECTING]._active_collector.get()  # type: ignore[no-any-return]


def is_known_not_to_collect() -> bool:
    """Whether no model is collecting outputs now. False for a release that does so in another way."""
    return _COLLECTING in sys.modules and collected_outputs() is None


def lengths_for_hooks(collected: dict[str, list[Any]]) -> dict[str, int] | None:
    """The shortest lists that the hooks treat as they treat these. None if they count the layers.

    The hook for hidden states adds its module's input too, if it finds the list empty.
    """
    if "_hidden_states_layers" in collected:
        return None
    return {key: int(key == "hidden_states" and bool(values)) for key, values in collected.items()}


@contextlib.contextmanager
def collecting_into(lists: dict[str, list[Any]]) -> Iterator[None]:
    """Within the context, the hooks append to these lists, and Dynamo can trace them.

    It cannot trace a context variable. transformers reads an attribute instead, but only if the whole model
    is compiled.
    """
    collector = sys.modules[_COLLECTING]._active_collector
    before, token = (collector.compiling, collector.global_var), collector.context_var.set(lists)
    collector.compiling, collector.global_var = True, lists
    try:
        yield
    finally:
        collector.compiling, collector.global_var = before
        collector.context_var.reset(token)
