"""A step on a wrapped model. All use of DistributedDataParallel's internals is here.

A step may run a pass more than once, or not in Python at all, so DistributedDataParallel's own communication
is switched off for it, and the step takes over its group and its settings.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stepbench.core.errors import UnsupportedError
from stepbench.fast.patching import replaced
from stepbench.meters.shards import is_sharded
from stepbench.meters.wrapping import is_ddp, is_fsdp
from stepbench.workloads.trees import map_tensors


def uncompiled(model: nn.Module) -> nn.Module:
    """What torch.compile was given."""
    return getattr(model, "_orig_mod", model)


def require_whole(model: nn.Module) -> None:
    """Nothing within the model may share its weights or gradients between ranks by itself."""
    if any(map(is_fsdp, model.modules())) or any(map(is_sharded, model.parameters())):
        raise UnsupportedError(
            "the model is sharded, by FSDP or as DTensors, and this step needs whole weights on each rank. "
            "Use DistributedDataParallel, or a plain training loop."
        )
    for name, part in model.named_modules():
        if is_ddp(part):
            raise UnsupportedError(
                f"{name or 'the model'} averages its gradients itself. "
                "Wrap the whole model in one DistributedDataParallel, and pass that."
            )


class Wrapper:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp: Any = ddp
        self.require_plain()
        self.module = uncompiled(ddp.module)
        self.group, self.bucket_bytes = ddp.process_group, ddp.bucket_bytes_cap

    def require_plain(self) -> None:
        """Asked before each call too, since a hook may be registered at any time."""
        ddp = self._ddp
        if ddp._delay_all_reduce_params or ddp._use_python_reducer:
            what = "delayed all-reduce or Python reducer"
        elif ddp.mixed_precision:
            what = "mixed_precision"
        elif ddp.static_graph:
            what = "static_graph"
        elif hook := ddp._get_ddp_logging_data().get("comm_hook"):
            what = f"communication hook, {hook}"
        elif hasattr(ddp, "buffer_hook"):
            what = "buffer hook"
        elif ddp._join_config.enable:
            what = "join()"
        else:
            return
        raise UnsupportedError(
            f"this step averages the gradients itself, and cannot honour DistributedDataParallel's {what}. "
            "Leave that out, or use a plain training loop."
        )

    def weights(self) -> list[Tensor]:
        return [w for name, w in self.module.named_parameters() if name not in self._ddp.parameters_to_ignore]

    def buffers(self) -> list[Tensor]:
        """Those that each step takes from the first rank."""
        ddp = self._ddp
        if not (ddp.forward_sync_buffers if hasattr(ddp, "forward_sync_buffers") else ddp.broadcast_buffers):
            return []
        return [one for name, one in self.module.named_buffers() if name not in ddp.parameters_to_ignore]

    def note_training(self) -> None:
        """So that the next evaluation takes the first rank's buffers, as after the wrapper's own step."""
        self._ddp.require_forward_param_sync = True

    def call_off(self) -> bool:
        """End a reduction that the wrapper has begun, and say whether there was one.

        After a forward pass of its own with no backward pass, it takes the next backward pass for that one.
        """
        try:
            self._ddp.reducer._check_reducer_finalized()
        except RuntimeError:
            self._ddp.reducer._reset_state()
            return True
        return False

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a function of the model. It still gets the wrapper, which only passes calls on."""
        ddp = self._ddp

        def placed(*args: Any, **kwargs: Any) -> Any:
            return (
                map_tensors(lambda t: t.to(ddp.device), (args, kwargs)) if ddp.device_ids else (args, kwargs)
            )

        def call(_: nn.Module, *args: Any) -> Any:
            with (
                replaced(ddp, "_pre_forward", placed),
                replaced(ddp, "_run_ddp_forward", self.module),
                replaced(ddp, "_post_forward", lambda output: output),
            ):
                return function(ddp, *args)

        call.__wrapped__ = function  # type: ignore[attr-defined]  # so that what it reads is watched
        return call
