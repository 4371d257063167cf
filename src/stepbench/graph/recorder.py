"""Running operators on fake tensors, and writing them down.

The user's own tensors stay in place. Each becomes an input when an operator first meets it, so tied weights
and tensors that a closure holds need no care. No real tensor is written to.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from stepbench.core.errors import UnsupportedError
from stepbench.graph import canonical, operators
from stepbench.graph.guards import Guard, Unknowable, read
from stepbench.graph.layouts import Layouts, blanks_like, is_plain
from stepbench.graph.program import (
    Input,
    Op,
    Program,
    Storage,
    Value,
    allocated_bytes,
    layout,
    make_op,
    tensors_by_path,
)
from stepbench.meters.dispatch import storage_id, talks_to_ranks, written
from stepbench.meters.source_lines import quoted_caller

aten = torch.ops.aten
_READS = (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default)


class CarriedOver(UnsupportedError):
    """The step has used a tensor that an earlier trace left behind."""


def _out_of_place(func: Any) -> Any:
    """Found by its arguments, since its name may differ: `transpose_.default` is `transpose.int`."""
    packet = getattr(aten, func._opname.removesuffix("_"), None)
    forms = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return next((form for form in forms if _parameters(form) == _parameters(func)), None)


def _parameters(func: Any) -> list[tuple[str, str]]:
    return [(one.name, str(one.type)) for one in func._schema.arguments]


class Recorder(TorchDispatchMode):
    def __init__(self, device: torch.device, names: dict[Tensor, str], module: Callable[[], str]) -> None:
        super().__init__()
        self.program, self.guards = Program(device), list[Guard]()
        self.leaves: dict[Tensor, Tensor | None] = {}  # the user's that need a gradient, and the one they had
        self.refusal: UnsupportedError | None = None  # kept, since the user's code may swallow it
        self.layouts = Layouts(device)
        self._names, self._module = names, module
        self._fake_mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False, static_shapes=True)
        # By memory and layout, so that autograd's detached aliases need no operator.
        self._values: dict[tuple[object, ...], Value] = {}
        self._storages: dict[int, Storage] = {}
        self._met: list[Tensor] = []  # held, so that their addresses stay theirs
        self._random_states: dict[torch.device, Tensor] = {}

    def close(self) -> None:
        """Or it would keep alive what the user replaces later, such as the optimizer's state."""
        self._met.clear()

    def refuse(self, what: str, kind: type[UnsupportedError] = UnsupportedError) -> NoReturn:
        self.refusal = self.refusal or kind(f"the step cannot be traced: {quoted_caller()} {what}")
        raise self.refusal

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For real work that is no part of the step."""
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            yield

    def blank(self, like: Tensor, device: torch.device | None = None) -> Tensor:
        """A fake tensor with memory of its own."""
        with self.aside():
            dense = torch.empty_like(like, device="meta")
            with self._fake_mode:
                return torch.empty_strided(
                    dense.shape, dense.stride(), dtype=like.dtype, device=device or self.program.device
                )

    def add_input(self, name: str, kind: Any, example: Any, fetch: Callable[[], Any]) -> Value:
        with self.aside():
            value = self._note(example) if isinstance(example, Tensor) else Value(example, Storage(0))
        self.program.inputs.append(Input(name, kind, value, fetch))
        return value

    def add_real(self, name: str, kind: Any, tensor: Tensor, fetch: Callable[[], Any]) -> Value:
        if type(tensor) not in (Tensor, nn.Parameter):
            self.refuse(f"uses {name}, which is a {type(tensor).__name__} and no plain tensor.")
        with self.aside():
            value = self.add_input(name, kind, self._fake_mode.from_tensor(tensor.detach()), fetch)
            self.stand_for(tensor, value)
        return value

    def stand_for(self, tensor: Tensor, value: Value) -> None:
        self._met.append(tensor)
        self._values.setdefault((storage_id(tensor), *layout(tensor)), value)

    def value_of(self, tensor: Tensor) -> Value:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            self.refuse("uses a sparse, nested or quantised tensor.")
        value = self._values.get((storage_id(tensor), *layout(tensor)))
        if isinstance(tensor, fake_tensor.FakeTensor):
            return value or self.refuse("uses a tensor from the step before.", CarriedOver)
        if tensor.requires_grad and tensor not in self.leaves:
            if not tensor.is_leaf:
                self.refuse("uses a tensor that was computed with gradients before the step.")
            self.leaves[tensor], tensor.grad = tensor.grad, None
        if value:
            return value
        trained = tensor.requires_grad or isinstance(tensor, nn.Parameter)
        name = self._names.get(tensor, "held")
        return self.add_real(name, "parameter" if trained else "buffer", tensor, lambda: tensor)

    def _note(self, fake: Tensor) -> Value:
        with self._fake_mode:
            example = fake.detach()  # holding `fake` itself would make autograd copy each gradient
        memory, device = storage_id(example), self.program.device
        if memory not in self._storages:
            self._storages[memory] = Storage(allocated_bytes(example, device))
        self._met.append(example)
        value = self._values[memory, *layout(example)] = Value(example, self._storages[memory])
        return value

    def append(self, op: Op) -> None:
        self.program.ops.append(op)

    def record_in_place(self, func: Any, fake: Tensor, *args: Any) -> None:
        """An operator that writes into its first argument and returns it, whatever its schema says."""
        with self.aside():
            value = self.value_of(fake)
            self.append(make_op(func, (value, *args), written=[value], outputs=(self._note(fake),)))

    def answer(self, question: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self.aside():
            asked = make_op(question, *self._with_values((args, kwargs)))
            try:
                guard = read(self.program, asked, quoted_caller())
            except Unknowable as error:
                self.refuse(str(error))
        self.guards.append(guard)
        return guard.answer

    def _with_values(self, arguments: Any) -> Any:
        def convert(leaf: Any) -> Any:
            if isinstance(leaf, torch.Generator):
                self.refuse("draws from a generator of its own. Leave `generator` out.")
            return self.value_of(leaf) if isinstance(leaf, Tensor) else leaf

        return map_aggregate(arguments, convert)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if func in _READS:
            return self.answer(func, args, kwargs)
        if talks_to_ranks(func):
            self.refuse("talks to other ranks.")
        with torch._C.DisableTorchFunction():
            if func is aten.lift_fresh.default and not isinstance(args[0], fake_tensor.FakeTensor):
                constant = args[0].clone()
                self.add_real("constant", "constant", constant, lambda: constant)
                return self._record(aten.clone.default, (constant,), {})
            if torch.Tag.inplace_view in func.tags:
                return self._change_layout(func, args, kwargs)
            return self._record(canonical.DECLARED_VIEWS.get(func, func), args, kwargs)

    def _change_layout(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """Recorded as a view, so that a value's layout never changes."""
        view = _out_of_place(func)
        if view is None or not view.is_view or not isinstance(args[0], fake_tensor.FakeTensor):
            self.refuse(f"changes a tensor's shape or memory in place, with {func._opname}.")
        self._record(view, args, kwargs)
        with self._fake_mode:
            func(*args, **kwargs)
        return args[0]

    def _record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        valued = self._with_values((args, kwargs))
        targets = written(func, args, kwargs) if func._schema.is_mutable else []
        target_values = [self.value_of(tensor) for tensor in targets]
        op = make_op(func, valued[0], valued[1], target_values, canonical.running_statistics(func, valued[0]))
        before = [layout(value.example) for value in op.inputs]
        result = self._run(op)
        if before != [layout(value.example) for value in op.inputs]:
            self.refuse(f"resizes a tensor in place, with {func._opname}.")
        found = tensors_by_path(result)
        if any(tensor.layout != torch.strided for tensor in found.values()):
            self.refuse("makes a sparse tensor, such as the gradient of an embedding with sparse=True.")
        self.layouts.correct(op, found)
        # A view that changes nothing, such as detach, needs no operator.
        if (
            targets
            or not found
            or any((storage_id(t), *layout(t)) not in self._values for t in found.values())
        ):
            op.paths, op.outputs = tuple(found), tuple(map(self._note, found.values()))
            op.phase = "forward" if torch._C._current_graph_task_id() == -1 else "backward"
            op.module = self._module()
            self.append(canonical.without_shape_operand(op))
            if op.is_random:
                self._watch_random_state(op.outputs[0].example.device)
        # An operator gives back the very tensor that it wrote to.
        theirs = {id(one.example): tensor for one, tensor in zip(target_values, targets, strict=True)}
        if isinstance(result, list | tuple):
            return type(result)(theirs.get(id(part), part) for part in result)
        return theirs.get(id(result), result)

    def _run(self, op: Op) -> Any:
        args, kwargs = op.filled([value.example for value in op.inputs])
        # The cache forgets that two fake results are one tensor, so a second trace would differ.
        self._fake_mode.cache_enabled = len(op.func._schema.returns) < 2
        try:
            with self._fake_mode:
                return op.func(*args, **kwargs)
        except (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException):
            self.refuse(f"calls {op.func._opname}, whose result's shape depends on the values.")
        except fake_tensor.UnsupportedOperatorException:
            self.refuse(f"calls {op.func.name()}, which has no fake implementation.")
        except RuntimeError:
            # Some fake kernels refuse what the real ones take, as that of grouped products does fp32.
            devices = {value.example.device for value in op.inputs}
            if not is_plain(op) or len(devices) != 1 or (real := self.layouts.real_result(op)) is None:
                raise
            with self._fake_mode:
                return blanks_like(real, devices.pop())

    def _watch_random_state(self, device: torch.device) -> None:
        """The real generator moves on with each draw, so that setting it cannot pass unseen."""
        self.require_random_state()
        torch.rand(1, device=device)
        self._random_states[device] = operators.generator_of(device).get_state()

    def watch_random_states(self) -> None:
        with self.aside():
            for device in {torch.device("cpu"), self.program.device}:
                operators.state_bytes(device)
                self._watch_random_state(device)

    def require_random_state(self) -> None:
        for device, state in self._random_states.items():
            if not torch.equal(state, operators.generator_of(device).get_state()):
                self.refuse("comes after the step has seeded torch's generator. Seed outside the step.")
