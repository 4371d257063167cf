"""The adapter for transformers' Trainer. It holds no technique, and only removes Trainer's own overhead.

For each micro-batch, Trainer walks through all of the model's modules twice: to set train mode, and to count
parameters. For each update it does so twice more, to clip and to clear the gradients. Under LoRA that takes
longer than a graph's replay. The walks are skipped while nothing has changed.

It also waits for the GPU twice, which keeps the host from preparing one micro-batch while the GPU replays the
one before:

- Its data loader uploads each batch with a blocking copy, and `unpad` would have to read the mask back. So
  small tensors are uploaded without waiting, from a copy on the CPU that `unpad` then reads.
- Trainer asks whether each loss is finite, to keep NaN out of its log. That is decided on the GPU instead.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from stepbench.compat.function_mode import DisableTorchFunctionSubclass
from stepbench.compat.modules import MEMBER_TABLES
from stepbench.compat.trainer import CLIPPING, GETTING_THE_BATCH, filters_losses, steps_since_log
from stepbench.runtime.patching import replaced
from stepbench.runtime.state import containers
from stepbench.runtime.user_code import is_library

if TYPE_CHECKING:
    from stepbench.script.boost.training import Training

Patch = Callable[[Any, str, Callable[[Any], Any]], None]  # gets an owner, a name, and what wraps the original
_ADDITIONS = (Tensor.add_, Tensor.add, Tensor.__iadd__, Tensor.__add__)


class TrainerAdapter:
    """Wraps some of Trainer's methods and `zero_grad`. They act only while the training is boosted."""

    def __init__(self, patch: Patch, current: Callable[[], "Training"]) -> None:
        self._current = current
        trainer_class = getattr(sys.modules["transformers.trainer"], "Trainer", None)
        patch(nn.Module, "zero_grad", functools.partial(self._around, self._zero_grad))
        methods = {
            "get_batch_samples": self._get_batch_samples,
            "training_step": self._training_step,
            "floating_point_ops": self._floating_point_ops,
            CLIPPING: self._clip_grad_norm,
        }
        for name, method in methods.items():
            if hasattr(trainer_class, name):
                patch(trainer_class, name, functools.partial(self._around, method))

    def _around(self, method: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return original(owner, *args, **kwargs)
            training, run = self._current(), functools.partial(original, owner, *args, **kwargs)
            is_boosted = training.is_boosted and training.engine and not training.engine.is_recording
            return method(training, owner, run) if is_boosted else run()

        return wrapper

    def _get_batch_samples(self, training: Any, trainer: Any, run: Callable[[], Any]) -> Any:
        copies, loaders = training.engine.host_copies, sys.modules.get("accelerate.data_loader")
        copies.clear()
        # The user's code could write into a batch through `.data`, which would leave its copy stale unseen.
        is_untouched = all(_is_librarys(trainer, name) for name in GETTING_THE_BATCH)
        send: Any = getattr(loaders, "send_to_device", None)
        if not (training.engine.has_replayed and is_untouched and send):
            return run()

        def send_without_waiting(*args: Any, **kwargs: Any) -> Any:
            with copies.uploading():
                return send(*args, **kwargs)

        with replaced(loaders, "send_to_device", send_without_waiting):
            return run()

    def _training_step(self, training: Any, trainer: Any, run: Callable[[], Any]) -> Any:
        engine = training.engine
        with _members_of(training, trainer.model).without_needless_train():
            loss = run()
        if engine.has_replayed and type(loss) is Tensor and filters_losses(trainer, sys._getframe(2)):
            loss = loss.as_subclass(_FilteredLoss)
            loss.steps = steps_since_log(trainer)
        return loss

    def _floating_point_ops(self, training: Any, trainer: Any, run: Callable[[], Any]) -> Any:
        with _members_of(training, trainer.model).with_counts_kept():
            return run()

    def _clip_grad_norm(self, training: Any, trainer: Any, run: Callable[[], Any]) -> Any:
        with _members_of(training, trainer.model).with_parameters_kept():
            return run()

    def _zero_grad(self, training: Any, module: nn.Module, run: Callable[[], Any]) -> Any:
        is_known = isinstance(members := training.adapter_state, Members) and members.are_of(module)
        with members.with_parameters_kept() if is_known else contextlib.nullcontext():
            return run()


class Members:
    """A model's modules and parameters, with a quick test of whether it still has just those."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._modules, self._params = model, list(model.modules()), list(model.parameters())
        tables = [vars(module)[name].values() for module in self._modules for name in MEMBER_TABLES]
        self._held, self._size = containers.Unchanged(tables), self._size_now()
        self._has_plain_walk = all(_is_librarys(model, name) for name in ("parameters", "named_parameters"))
        self._has_plain_train = all(_is_librarys(module, "train") for module in self._modules)
        count: Any = getattr(model, "num_parameters", None)
        self._count = functools.cache(count) if _is_librarys(model, "num_parameters") else None

    def are_of(self, model: nn.Module) -> bool:
        return model is self._model and self._held.holds() and self._size_now() == self._size

    def _size_now(self) -> int:
        return sum(map(Tensor.numel, self._params))

    @contextlib.contextmanager
    def without_needless_train(self) -> Iterator[None]:
        """Skip the first `model.train()` in the context, if every module is in train mode already."""
        with contextlib.ExitStack() as patched:

            def train(mode: bool = True) -> nn.Module:
                patched.close()  # before the model's call, whose guard would see the patch
                is_set = mode is True and all(map(operator.attrgetter("training"), self._modules))
                return self._model if is_set else self._model.train(mode)

            if self._has_plain_train:
                patched.enter_context(replaced(self._model, "train", train))
            yield

    def with_counts_kept(self) -> contextlib.AbstractContextManager[None]:
        return (
            replaced(self._model, "num_parameters", self._count) if self._count else contextlib.nullcontext()
        )

    def with_parameters_kept(self) -> contextlib.AbstractContextManager[None]:
        def parameters(recurse: bool = True) -> Iterator[nn.Parameter]:
            return iter(self._params) if recurse else type(self._model).parameters(self._model, recurse)

        is_plain = self._has_plain_walk and "parameters" not in vars(self._model)
        return replaced(self._model, "parameters", parameters) if is_plain else contextlib.nullcontext()


def _members_of(training: "Training", model: nn.Module) -> Members:
    if not (isinstance(members := training.adapter_state, Members) and members.are_of(model)):
        members = training.adapter_state = Members(model)
    return members


def _is_librarys(owner: object, method: str) -> bool:
    """Whether the object has this method, as a library defines it."""
    return method not in vars(owner) and is_library(getattr(getattr(owner, method, None), "__module__", None))


class _FilteredLoss(Tensor):
    """A loss that says it is finite. If it is not, adding it to a total adds what Trainer would have."""

    steps: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("isnan", "isinf"):
            return False
        with DisableTorchFunctionSubclass():
            if func in _ADDITIONS and isinstance(loss := args[1], cls):
                return func(args[0], torch.where(loss.isfinite(), loss, args[0] / (1 + loss.steps)))
            return func(*args, **(kwargs or {}))
