"""Guards: checks that a module would do what it did before, so that its Python can be skipped.

There are two kinds. If only library code runs in the module, the guard is a snapshot of everything that the
module and that code hold. If any of the user's code runs, Dynamo must trace the module whole and find no side
effects, and the guard is Dynamo's own. Custom autograd functions are treated like modules.
"""

import contextlib
from collections.abc import Callable, Hashable
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from stepbench.base.errors import UnsupportedError
from stepbench.compat import hf
from stepbench.compat.modules import has_backward_hooks
from stepbench.fast.recording.dynamo_guards import DynamoTracer, Untraceable
from stepbench.fast.recording.placeholder import WORKAROUND, Placeholder
from stepbench.introspection.structure import is_transformers_model, transformers_models
from stepbench.runtime.state.python_state import PythonState
from stepbench.runtime.user_code import MODEL_LIBRARIES, Functions, is_library, package_of

_MAX_SNAPSHOTS = 4  # of one module within one call, as with and without its adapters
_RETRIES = (1, 4)  # calls until a module that got no guard is tried again
Examples = Callable[[], tuple[Any, Any]]  # makes arguments of the call's layouts
Restorer = Callable[[], contextlib.AbstractContextManager[Any]]
Tracers = dict[type, DynamoTracer]


class Guard:
    """One state of a module, under which its recorded calls are valid."""

    def __init__(self, owner: "Guards", key: Callable[[], Hashable] | None = None) -> None:
        """`key()` evaluates Dynamo's guards, and must keep returning the same.

        Without it, a snapshot is used.
        """
        self.owner, self._key, self._expected = owner, key, key() if key else None
        self.functions: Functions = {}
        self.state = owner.snapshot({})
        self.tensors: list[Tensor] = []  # that Dynamo's trace reads, beside parameters
        self.user_code: frozenset[CodeType] = frozenset()  # that Dynamo has traced
        self.unread_keywords: frozenset[str] = frozenset()  # arguments that are known to have no effect

    def cover(self, functions: Functions) -> None:
        """Add the globals that these functions name to the snapshot. Call it only while the guard holds."""
        if not functions.keys() <= self.functions.keys():
            self.functions |= functions
            self.state = self.owner.snapshot(self.functions)

    def holds(self) -> bool:
        """Whether the module is still in this state."""
        if not self._key:
            return self.state.change() is None
        try:
            return self._key() == self._expected and self.state.code.change() is None
        except Untraceable:
            return False

    def restorer(self) -> Restorer:
        """A context that puts the module back into this state, if the loss function has changed it since."""
        if self.holds():
            return contextlib.nullcontext
        restored = self.state.restorer()
        with restored():
            if self.holds():
                return restored
        what = self.state.change() or f"something that {self.owner.label} reads"
        raise UnsupportedError(f"the loss function changes `{what}` after the model used it. {WORKAROUND}")


OnChange = Callable[[str, list[Guard]], None]  # gets the name of what changed, and the guards now stale


class Guards:
    """All the guards of one module or autograd function, or the reason why it can have none."""

    def __init__(
        self, target: Any, label: str, device: torch.device, in_library: bool, tracers: Tracers
    ) -> None:
        """`in_library` says that library code calls the target, and may pass it state that no snapshot holds.

        `tracers` are kept by class, so that a model's blocks share one trace.
        """
        self._tracers = tracers
        self._target, self.label, self._device = target, label, device
        self._snapshots: list[Guard] = []
        self._traced: dict[Hashable, Guard] = {}
        self._newest: dict[Hashable, Guard] = {}  # for each call that Dynamo has traced
        self._sees_patches = False  # Dynamo's guards fail unless the interception is removed
        self._latest: Guard | None = None
        self._tracer: DynamoTracer | None = None
        self.refusal: str | None = None  # why its Python must run on every call
        self._calls_until_retry, self._retries = 0, iter(_RETRIES)
        self.changes_state = False  # in its latest probe
        has_children = isinstance(target, nn.Module) and next(target.children(), None) is not None
        if (in_library and has_children) or not is_library(getattr(target.forward, "__module__", "torch")):
            self.use_dynamo()

    def refuse(self, reason: str, for_good: bool = True) -> None:
        """Let the module's Python run in every call.

        Unless it is `for_good`, a guard is tried again a few times, since the module may only be filling a
        cache.
        """
        self.refusal, self._calls_until_retry = reason, 0 if for_good else next(self._retries, 0)

    def accept(self) -> None:
        """Note that a call was recorded under a guard, which resets the retries."""
        self.changes_state, self._retries = False, iter(_RETRIES)

    def count_call(self) -> None:
        """Count down to the next retry."""
        self._calls_until_retry -= 1
        if self._calls_until_retry == 0:
            self.refusal = None

    def snapshot(self, functions: Functions) -> PythonState:
        return PythonState(self._device, {self.label: self._target}, functions)

    @property
    def uses_dynamo(self) -> bool:
        return self._tracer is not None

    def use_dynamo(self) -> None:
        """Switch from snapshots to Dynamo's guards. If those were already in use, give up on guards.

        A user's module around a transformers model gets none either, since guarding its parts is faster.
        """
        target = self._target
        is_users_module = isinstance(target, nn.Module) and not is_library(type(target).__module__)
        if self._tracer:
            self.refusal = f"`{self.label}` runs code that Dynamo does not trace"
        elif is_users_module and transformers_models(target):
            self.refusal = f"`{self.label}` is your own module around a transformers model"
        self._tracer = self._tracer or self._tracers.setdefault(type(target), DynamoTracer(self._device))
        self._snapshots = []

    def holding(self) -> Guard | None:
        """A snapshot guard that matches the present state."""
        return next((guard for guard in self._snapshots if guard.holds()), None)

    def renew(self, keep_others: bool, on_change: OnChange) -> Guard | None:
        """Make a snapshot guard for the present state, and drop stale ones.

        None if a snapshot will not do.
        """
        guard = Guard(self)
        if any(type(tensor) is Placeholder for tensor in guard.state.labels):  # as under `functional_call`
            self.refuse(f"`{self.label}` holds a tensor that the step has computed")
            return None
        stale = self._snapshots[: -_MAX_SNAPSHOTS + 1] if keep_others else self._snapshots
        if stale:
            on_change(stale[0].state.change() or self.label, stale)
        self._snapshots = [*self._snapshots[len(stale) :], guard]
        if has_backward_hooks(self._target):
            self._snapshots.pop()
            return None
        if guard.state.skipped:
            self.use_dynamo()
            return None
        return guard

    def known(self, function: Any, call: Hashable, examples: Examples) -> Guard | None:
        """The guard that `traced` would return, if that needs no new trace.

        It works while torch is patched.
        """
        if not (self._tracer and self._latest) or self._sees_patches or self._latest.state.code.change():
            return None
        try:
            return self._traced.get((call, self._tracer.check(function, *examples(), may_trace=False).key))
        except Untraceable:
            return None

    def traced(self, function: Any, call: Hashable, examples: Examples, on_change: OnChange) -> Guard | None:
        """A guard from Dynamo, which traces the call if necessary.

        `call` describes the arguments and flags.
        """
        if self._latest and (changed := self._latest.state.code.change()):
            on_change(changed, list(self._traced.values()))
            self._traced, self._newest, self._latest = {}, {}, None
            if self._tracers[type(self._target)] is self._tracer:
                self._tracers[type(self._target)] = DynamoTracer(self._device)
            self._tracer = self._tracers[type(self._target)]
        tracer = self._tracer
        assert tracer
        try:
            key, code, tensors = tracer.check(function, *examples())
            if (guard := self._traced.get((call, key))) is None:
                if has_backward_hooks(self._target):
                    return None
                guard = Guard(self, lambda: tracer.check(function, *examples()).key)
                plain = (t for t in tensors if type(t) is Tensor and t.device == self._device)
                guard.user_code, guard.tensors = code, [t for t in plain if not t.requires_grad]
        except Untraceable as error:
            self.refuse(f"`{self.label}` {error}", for_good=False)
            return None
        self._sees_patches = (call, key) in self._traced  # since `known` has not found it
        if (call, key) not in self._traced:
            if before := self._newest.get(call):
                on_change(before.state.change() or f"a value that {self.label} reads", [])
            self._newest[call] = guard
            self._traced[call, key] = guard
        self._latest = guard
        return guard


def may_get_hidden_state(module: nn.Module, callers: list[nn.Module]) -> bool:
    """Whether a caller is from a model library, and so may pass the module more than its arguments.

    transformers does so through a context variable, to collect its layers' outputs. A whole model of its own
    is called without that, as when TRL calls a language model's backbone.
    """
    if not any(package_of(type(caller).__module__) in MODEL_LIBRARIES for caller in callers):
        return False
    return not (is_transformers_model(module) and hf.is_known_not_to_collect())
