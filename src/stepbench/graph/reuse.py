"""Writing a result over an operand that is not needed again.

A language model's peak is often in its loss, where three copies of the logits meet. This makes it two.
"""

from typing import Any, NamedTuple

import torch

from stepbench.graph import timeline
from stepbench.graph.program import Op, Program, Value, layout, make_op
from stepbench.graph.rewriter import Rewriter

aten = torch.ops.aten


class _Form(NamedTuple):
    func: Any
    keyword: str  # of its result
    operand: int  # the argument that can take the result


_FORMS = {
    # Its kernels sum a row of the gradient, and only then read and write each entry of it.
    aten._log_softmax_backward_data.default: _Form(aten._log_softmax_backward_data.out, "out", 0),
    # It reads only the shape of its input, which under CUDA's autocast is a copy for the loss alone.
    aten.nll_loss_backward.default: _Form(aten.nll_loss_backward.grad_input, "grad_input", 1),
}


def overwrites(op: Op) -> bool:
    """Whether it comes from this pass."""
    return bool(op.origins and op.writes) and op.origins[0].func in _FORMS


def reuse_memory(program: Program) -> Program:
    lives, rewriter = timeline.lives(program), Rewriter(program)
    named = program.gradients | program.returned_storages()
    for position, op in enumerate(program.ops):
        if (target := _target(op)) and named.isdisjoint(op.touched):
            dies = target.storage in lives and lives[target.storage][1] == position
            if dies and not any(map(rewriter.is_replaced, op.inputs)):
                op = _overwriting(op, target, rewriter)
        rewriter.keep(op)
    return rewriter.result()


def _target(op: Op) -> Value | None:
    if op.func not in _FORMS:
        return None
    args, result = op.filled(op.inputs)[0], op.outputs[0]
    target: Value = args[_FORMS[op.func].operand]
    by_rows = op.func is aten.nll_loss_backward.default or args[2] in (-1, target.example.dim() - 1)
    fits = (
        sum(isinstance(one, Value) and one.storage is target.storage for one in args) == 1
        and target.storage.size == result.storage.size
        and layout(target.example) == layout(result.example)
        and target.example.is_contiguous()
    )
    return target if fits and by_rows else None


def _overwriting(op: Op, target: Value, rewriter: Rewriter) -> Op:
    """The rewriter puts the operand's storage in place of the result's."""
    form, result = _FORMS[op.func], op.outputs[0]
    written = make_op(form.func, op.filled(op.inputs)[0], {form.keyword: target}, [target])
    alias = Value(result.example, target.storage)
    rewriter.replace(result, alias)
    return op.changed(func=form.func, arguments=written.arguments, writes=written.writes, outputs=(alias,))
