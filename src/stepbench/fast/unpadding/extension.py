"""Checking, operator by operator, that added padding leaves the batch's own results as they are.

The tape runs twice: on a short batch, and on its extension. Sizes that differ between the two runs show which
dimensions have the length. In the second run, each tensor must equal the first run's at the positions that
both have. That holds for an operator that does not read along the length. One that does, such as a sum, needs
the added elements to be neutral for it.

So each tensor has a *fill*: the value of all its added elements, if that is known. It is 0 for the attention
mask, -100 for the labels, and 0 for any product with the mask. Slicing off the last position, as `x[:, :-1]`
does, makes it unknown, since that position then counts as added. A mean has no neutral element at all.

These rules do not look at the trial batch's values, so they hold for every batch. Two operators need more: a
negative index would count from the new end, and an integer maximum might be below its fill. Those are left to
a check of each batch. Last, the added elements must stay finite, since zero times NaN is not zero.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepbench.base.errors import UnsupportedError
from stepbench.compat.dispatch import TorchDispatchMode, arguments_by_name, disable_current_modes, written
from stepbench.compat.low_precision import LINEAR_4BIT
from stepbench.compat.pytree import tree_leaves, tree_map_only
from stepbench.fast.unpadding import operators as ops
from stepbench.fast.unpadding.views import ViewNotes
from stepbench.introspection.source_lines import caller

Fill = float | None  # for a tensor without the length, the value of all its elements

_TAKE_SIZES = ops.FACTORIES | ops.RESHAPES | {"arange", "expand", "slice"}
_KEEP_POSITIONS = ops.LOOKUPS | ops.NORMS | {"arange", "tril", "triu", "view_as_complex", "view_as_real"}
_NEUTRAL: dict[str, float] = {"sum": 0, "any": 0, "count_nonzero": 0, "linalg_vector_norm": 0, "all": 1}
# A large negative number will not do for a softmax, which spreads a row that is all masked over its length.
_NEUTRAL |= {"_softmax": -math.inf, "logsumexp": -math.inf}
_MAXIMA = {"amax", "argmax", "max"}
_MASKED_OUT = -1e4  # or less, for a maximum of floats


class Operator(NamedTuple):
    """One operator of the short run."""

    func: Any
    numbers: list[Any]  # among its arguments
    shapes: list[torch.Size]  # of its operands, and then of its results
    extremes: list[float]  # the lowest and highest values of its results of a floating-point dtype


def _describe(func: Any, arguments: Any, result: Any) -> tuple[Operator, list[Tensor]]:
    leaves = tree_leaves(arguments)
    tensors = [leaf for leaf in (*leaves, *tree_leaves(result)) if isinstance(leaf, Tensor)]
    numbers = [leaf for leaf in leaves if isinstance(leaf, int | float) and leaf == leaf]
    extremes = [] if func.is_view or "empty" in ops.name_of(func) else extremes_of(result)
    return Operator(func, numbers, [tensor.shape for tensor in tensors], extremes), tensors


def extremes_of(tree: Any) -> list[float]:
    """The lowest and highest value of each float tensor in it, or NaN. Its Python floats count too."""
    leaves = tree_leaves(tree)
    floats = [t for t in leaves if isinstance(t, Tensor) and t.is_floating_point() and t.numel()]
    with disable_current_modes():
        found = [end.item() for tensor in floats for end in tensor.detach().aminmax()]
    return found + [leaf for leaf in leaves if isinstance(leaf, float)]


class OperatorLog(TorchDispatchMode):
    """Records the short run."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: list[Operator] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.operators.append(_describe(func, (args, kwargs), result)[0])
        return result


class _ReadsAddedPadding(Exception):
    pass


class ExtensionMode(TorchDispatchMode):
    """Follows the extended run, and raises UnsupportedError at an operator that added padding may change."""

    def __init__(self, short: Sequence[Operator], added: int) -> None:
        """`added` is the difference between the two lengths."""
        super().__init__()
        self._short: Iterator[Operator] = iter(short)
        self._added = added
        self.fills = ViewNotes[Fill]()
        self.lower_bounds: list[tuple[Tensor, float]] = []  # that each batch must keep to
        self._cut = ViewNotes[bool]()  # views that stop short of the end of the length
        self._growth: dict[int, dict[int, int]] = {}  # of the current operator's tensors: by id, then by dim

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        targets = written(func, args, kwargs)
        was_finite = bool(targets) and all(map(math.isfinite, extremes_of((args, kwargs))))
        result = func(*args, **kwargs)
        (ours, tensors), short = _describe(func, (args, kwargs), result), next(self._short, None)
        if short is None or short.func is not func or [*map(len, short.shapes)] != [*map(len, ours.shapes)]:
            raise UnsupportedError(f"{caller()} runs other operators for a longer batch")
        self._growth = {
            id(tensor): {
                dim: a - b for dim, (a, b) in enumerate(zip(tensor.shape, shape, strict=True)) if a != b
            }
            for tensor, shape in zip(tensors, short.shapes, strict=True)
        }
        outputs, name = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)], ops.name_of(func)
        if name == "slice" and ours.shapes[0] == ours.shapes[1] and short.shapes[0] == short.shapes[1]:
            return result  # all of it, as in `mask[:, -length:]`
        try:
            sizes_only = name in _TAKE_SIZES and (name != "slice" or ours.numbers[:2] == short.numbers[:2])
            if ours.numbers != short.numbers and not sizes_only:
                raise _ReadsAddedPadding
            _require(not any(map(self._cut.get, targets)))  # it would write the batch's own last position
            with disable_current_modes():
                fill = self._fill_of(func, args, kwargs, outputs)
        except _ReadsAddedPadding:
            raise UnsupportedError(
                f"`{name or func.name()}` at {caller()} depends on how much padding the batch has"
            ) from None
        if all(map(math.isfinite, short.extremes)) and not all(map(math.isfinite, ours.extremes)):
            was_finite = was_finite if targets else all(map(math.isfinite, extremes_of((args, kwargs))))
            if was_finite or any(map(math.isnan, ours.extremes)):
                raise UnsupportedError(f"`{name}` at {caller()} would not be finite on added padding")
        for target in targets:
            self.fills.forget_views(target)
        for output in outputs:
            if func.is_view and self._cut.get(args[0]):
                self._cut.set(output, True)
            self.fills.set(output, fill)
        return result

    def _fill_of(self, func: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> Fill:
        """The results' fill. Raises if their own elements may differ from the short run's."""
        name, operands = ops.name_of(func), [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        if name in ops.CONSTANTS:
            return outputs[0][(0,) * outputs[0].ndim].item() if outputs[0].numel() else None
        if name == "index":
            along = [
                ids for dim, ids in enumerate(args[1]) if ids is not None and dim in self._growth[id(args[0])]
            ]
            self.lower_bounds += [(ids, 0) for ids in along]
        if name in ("sqrt", "pow") and operands[0].requires_grad and self._growth[id(operands[0])]:
            is_root = name == "sqrt" or isinstance(args[1], Tensor) or args[1] < 1
            _require(not (is_root and self._fill(operands[0]) == 0))  # its gradient would be infinite
        if ops.is_elementwise(func):
            return self._elementwise(func, args, kwargs, outputs[0])
        if name in ops.RESHAPES | ops.REORDERINGS:
            return self._fill_within(args[0], outputs[0])
        if name in ops.FACTORIES | _KEEP_POSITIONS or not any(
            self._growth[id(t)] for t in (*operands, *outputs)
        ):
            return None
        if name in ops.NLL_LOSSES:
            is_ignored = self._fill(args[1]) == args[4]
            _require(
                min(1, args[0].ndim - 1) not in self._growth[id(args[0])] and (is_ignored or not args[3])
            )
            return None if args[3] or not is_ignored else 0
        if name in ops.MATMULS:
            left, right = operands[-2:]
            _require(
                left.ndim - 1 not in self._growth[id(left)] or 0 in (self._fill(left), self._fill(right))
            )
            return None
        if func.name() == LINEAR_4BIT:
            _require(args[0].ndim - 1 not in self._growth[id(args[0])])
            return None
        if name == "repeat":
            _require(all(args[1][dim - args[0].ndim] == 1 for dim in self._growth[id(args[0])]))
            return self._fill(args[0])
        if name in ("cat", "stack"):
            return self._joined(
                args[0], outputs[0], ops.dims_of(func, args, kwargs)[0] if name == "cat" else None
            )
        if name == "constant_pad_nd":
            fill, rights = (
                self._fill(args[0]),
                dict(zip(reversed(range(args[0].ndim)), args[1][1::2], strict=False)),
            )
            is_same = fill == arguments_by_name(func, args, kwargs)["value"]
            _require(is_same or all(rights.get(dim, 0) <= 0 for dim in self._growth[id(args[0])]))
            return fill if is_same and min(args[1]) >= 0 else None
        return self._along_dims(func, args, kwargs, operands, outputs)

    def _along_dims(
        self, func: Any, args: Any, kwargs: Any, operands: list[Tensor], outputs: list[Tensor]
    ) -> Fill:
        """For an operator that works along some dimensions, or along all if it names none."""
        name, source = ops.name_of(func), args[3] if ops.name_of(func) == "scatter_add" else args[0]
        dims, fill = ops.dims_of(func, args, kwargs), self._fill(source)
        along = [
            growth
            for tensor in operands
            for dim, growth in self._growth[id(tensor)].items()
            if not dims or dim in [other % tensor.ndim for other in dims]
        ]
        if not along:
            keeps_fill = name in ("slice", "select") or (name in ("sum", "mean") and fill == 0)
            return self._fill_within(source, outputs[0]) if keeps_fill else None
        is_length = along == [self._added]  # and not the rows and the length, flattened
        if name in ("slice", "select"):
            named = arguments_by_name(func, args, kwargs)
            start = named.get("index", named.get("start")) or 0
            reaches_end = name == "slice" and (named["end"] is None or named["end"] >= source.shape[dims[0]])
            _require(start >= 0 and (is_length or (reaches_end and not start)))
            if (
                not reaches_end
                and self._growth[id(outputs[0])].get(dims[0] % source.ndim)
                and name == "slice"
            ):
                self._cut.set(outputs[0], True)
            return fill if reaches_end else None
        if name in _MAXIMA:
            _require(fill is not None and (is_length or name != "argmax"))
            assert fill is not None
            if source.is_floating_point():
                _require(fill <= _MASKED_OUT)
            else:  # as in `(positions * mask).argmax()`
                self.lower_bounds.append((source, fill))
            return None
        is_neutral = fill is not None and fill == _NEUTRAL.get(name, 0 if name == "scatter_add" else None)
        _require(is_neutral or (name == "cumsum" and is_length))
        return 0 if name == "_softmax" else None

    def _joined(self, parts: Sequence[Tensor], result: Tensor, dim: int | None) -> Fill:
        fills = [self._fill(part) for part in parts]
        growing = [
            at
            for at, part in enumerate(parts)
            if dim is not None and dim % result.ndim in self._growth[id(part)]
        ]
        if growing:  # what follows the part with the length takes the place of its added elements
            _require(len(growing) == 1)
            fills = fills[growing[0] :]
            _require(len(fills) == 1 or (None not in fills and len(set(fills)) == 1))
        return fills[0] if len(set(fills)) == 1 else None

    def _elementwise(self, func: Any, args: Any, kwargs: Any, result: Tensor) -> Fill:
        name = ops.name_of(func)
        fills = [self._fill_within(arg, result) if isinstance(arg, Tensor) else arg for arg in args]
        if (name in ops.PRODUCTS and 0 in fills[:2]) or (name == "div" and fills[0] == 0 != fills[1]):
            return 0
        if name == "where" and fills[0] is not None:
            return fills[1 if fills[0] else 2]  # type: ignore[no-any-return]
        if name == "masked_fill" and fills[1] is not None:
            return fills[2 if fills[1] else 0]  # type: ignore[no-any-return]
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_random = torch.Tag.nondeterministic_seeded in func.tags or name == "empty_like"
        if is_random or any(self._fill_within(tensor, result) is None for tensor in tensors):
            return None
        args, kwargs = tree_map_only(
            Tensor, lambda t: t.new_full((), self._fill_within(t, result)), (args, kwargs)
        )
        return tree_leaves(func(*args, **kwargs))[0].item()  # type: ignore[no-any-return]

    def _fill(self, tensor: Tensor) -> Fill:
        return self.fills.get(tensor)

    def _fill_within(self, operand: Tensor, result: Tensor) -> Fill:
        """The operand's fill, unless some of the result's added elements come from its own elements."""
        return (
            self._fill(operand)
            if len(self._growth[id(operand)]) in (0, len(self._growth[id(result)]))
            else None
        )


def _require(condition: bool) -> None:
    if not condition:
        raise _ReadsAddedPadding
