"""Outputs that a script holds at its `backward`, and that are computed only if it reads them.

In `outputs = model(**batch); outputs.loss.backward()`, the logits and the key-value cache are still alive. To
compute them would rule out `unpad`, `head` and compiled blocks, and most scripts never look at them. One that
does may do so after the update. So the trained parameters are copied, which costs far less, and a read runs
the tape's forward pass again on the copies, eagerly and with its padding.
"""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from stepbench.base.errors import UnsupportedError
from stepbench.compat.autograd_graph import without_activations
from stepbench.compat.function_mode import DisableTorchFunctionSubclass, whole_kwargs
from stepbench.compat.pytree import tree_leaves
from stepbench.compat.tensors import version
from stepbench.fast.boost.returned_caches import ReturnedCaches
from stepbench.fast.recording.deferral import Deferred
from stepbench.fast.recording.placeholder import Placeholder
from stepbench.fast.recording.tape import Tape
from stepbench.fast.recording.torch_functions import DESCRIBING, REQUIRES_GRAD
from stepbench.runtime.patching import replaced_in_class
from stepbench.runtime.state.undo import Snapshot

_FREED = (
    "Trying to backward through the graph a second time. stepbench boost has freed it in an earlier "
    "backward pass. Pass retain_graph=True to that one."
)
_STALE = (
    "the script reads an output of a training pass after it has changed the model. "
    "Run `stepbench boost --without graph,unpad,head`."
)


class _Freed(torch.autograd.Function):
    """Gives a value an autograd history that refuses a backward pass, as eager's does once it is freed."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, value: Callable[[], Tensor]) -> Tensor:
        return value()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        _refuse()


def _refuse(*_: object) -> NoReturn:
    raise RuntimeError(_FREED)


def with_freed_history(value: Tensor) -> Tensor:
    """The value as the script would hold it after its backward pass: with `requires_grad` and a `grad_fn`."""
    with torch.inference_mode(False), torch.enable_grad():
        return _Freed.apply(torch.empty(0, requires_grad=True), value.detach)  # type: ignore[no-any-return]


class _Postponed(Placeholder):
    """A placeholder that becomes its value when a torch function needs that."""

    pending: "Postponement"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = whole_kwargs(func, args, kwargs)
        if func in DESCRIBING or func == REQUIRES_GRAD:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, _Postponed):
                leaf.require_value()
        return func(*args, **kwargs)

    def require_value(self) -> None:
        self.pending.compute()
        if isinstance(self, _Postponed):  # an earlier try has failed
            raise UnsupportedError(_STALE)

    def __repr__(self) -> str:  # type: ignore[override]
        self.require_value()
        return repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.require_value()
        return self.__reduce_ex__(protocol)


def to_copy(deferred: Deferred, constant: Collection[Tensor]) -> list[Tensor]:
    """The tensors that a second run of the tape needs as they are now, apart from the `constant` ones."""
    read = [param for call in deferred.calls for param in call.parameters if param not in constant]
    inputs = [given.tensor for given in deferred.inputs if not given.upload and given.tensor not in constant]
    return list(dict.fromkeys([*read, *deferred.calls[-1].state, *inputs]))


class Postponement:
    """What is needed to compute one pass's postponed outputs. Those outputs alone keep it alive."""

    def __init__(
        self,
        deferred: Deferred,
        caches: ReturnedCaches,
        constant: Collection[Tensor],
        device: torch.device,
        on_read: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        """Create it before the tape runs. `constant` has parameters that nothing is expected to write to."""
        self._deferred, self._device, self._on_read = deferred, device, on_read
        self._caches, self._is_computed = caches, False
        self.constant, self._versions = constant, list(map(version, constant))
        tensors = to_copy(deferred, constant)
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        with torch.no_grad():
            self._copies = dict(zip(floats, torch._foreach_mul(floats, 1) if floats else (), strict=True))
            self._copies |= {tensor: tensor.clone() for tensor in tensors if tensor not in self._copies}
        self._random_state = Snapshot([], device, None)
        self._outputs: dict[int, weakref.ref[Placeholder]] = {}

    def take(self, placeholder: Placeholder) -> None:
        """Make this placeholder compute itself when it is read."""
        assert placeholder.tape_slot is not None
        self._outputs[placeholder.tape_slot] = weakref.ref(placeholder)
        placeholder.made_by, placeholder.__class__ = None, _Postponed
        vars(placeholder)["pending"] = self

    def would_move(self, tensor: Tensor, value: Tensor) -> bool:
        """Whether a copied tensor is about to get new memory, which would make its module's guard fail."""
        return tensor in self._copies and value.data_ptr() != tensor.data_ptr()

    def compute(self) -> None:
        """Turn all the outputs that are still held into real tensors."""
        held = {slot: alive for slot, ref in self._outputs.items() if (alive := ref()) is not None}
        if self._is_computed or not (held or self._caches.held):
            return
        self._is_computed = True  # already, since what follows uses `.data` too
        if list(map(version, self.constant)) != self._versions:
            raise UnsupportedError(_STALE)
        with self._on_read(), torch.inference_mode(False), self._as_in_the_pass() as tape:
            inputs = [given.on(self._device) for given in self._deferred.inputs]
            values = tape.run(inputs, held, self._caches.invoke)
            values = {slot: _without_history(value) for slot, value in values.items()}
        self._outputs, self._copies = {}, {}
        for slot, placeholder in held.items():
            del vars(placeholder)["pending"]
            placeholder.__class__ = Placeholder
            placeholder.become(values[slot])

    @contextlib.contextmanager
    def _as_in_the_pass(self) -> Iterator[Tape]:
        tape = Tape(self._deferred.calls, self._device)
        with contextlib.ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)
            stack.callback(Snapshot([], self._device, None).restore)
            self._random_state.restore()
            for tensor, copy in self._copies.items():
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = copy
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(without_activations(_refuse))
            yield tape


def _without_history(value: Tensor) -> Tensor:
    return with_freed_history(value) if value.requires_grad else value.detach()


@contextlib.contextmanager
def computed_before_changes(pending: Callable[[], "Postponement | None"]) -> Iterator[None]:
    """Within the context, the outputs are computed before a change that their copies do not cover.

    Converting or resizing a model, merging adapters and loading weights all begin with one of these calls.
    """
    data: Any = Tensor.data
    load = nn.Module.load_state_dict

    def get_data(param: Tensor) -> Any:
        if (outputs := pending()) and param in outputs.constant:
            outputs.compute()
        return data.__get__(param)

    def set_data(param: Tensor, value: Tensor) -> None:
        if (outputs := pending()) and (param in outputs.constant or outputs.would_move(param, value)):
            outputs.compute()
        data.__set__(param, value)

    def load_state_dict(*args: Any, **kwargs: Any) -> Any:
        if (outputs := pending()) and outputs.constant:
            outputs.compute()
        return load(*args, **kwargs)

    with (
        replaced_in_class(nn.Parameter, "data", property(get_data, set_data)),
        replaced_in_class(nn.Module, "load_state_dict", load_state_dict),
    ):
        yield


def under_adapters(model: nn.Module) -> list[Tensor]:
    """The parameters of peft's models. The frozen ones are most of such a model, and are not copied."""
    adapted = [part for part in model.modules() if "peft_config" in vars(part)]
    return list(dict.fromkeys(param for part in adapted for param in part.parameters()))
