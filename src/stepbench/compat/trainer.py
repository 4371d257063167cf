"""Internals of the loop of transformers' Trainer."""

from types import FrameType
from typing import Any

# The methods through which a batch passes on its way to the model.
GETTING_THE_BATCH = (
    "get_batch_samples",
    "training_step",
    "_prepare_inputs",
    "_prepare_input",
    "compute_loss",
)
CLIPPING = "_clip_grad_norm"
_LAST_LOGGED = "_globalstep_last_logged"


def filters_losses(trainer: Any, caller: FrameType) -> bool:
    """Whether the caller is Trainer's loop, which swaps a loss that is not finite for the running mean."""
    is_loop = caller.f_globals.get("__name__") == "transformers.trainer"
    is_known = {"isnan", "isinf", _LAST_LOGGED}.issubset(caller.f_code.co_names)
    return is_loop and is_known and trainer.args.logging_nan_inf_filter


def steps_since_log(trainer: Any) -> int:
    return int(trainer.state.global_step - getattr(trainer, _LAST_LOGGED))
