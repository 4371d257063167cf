"""Writing a result over an operand that is not needed again.

A language model's peak is often in its loss, where three copies of the logits meet. This makes it two.
"""

import torch

from stepbench.graph import timeline
from stepbench.graph.program import Op, Program, Value, layout, make_op
from stepbench.graph.rewriter import Rewriter

aten = torch.ops.aten

# Its kernels sum a row of the gradient, and only then read and write each entry of it.
FUNCTIONAL, OVERWRITING = aten._log_softmax_backward_data.default, aten._log_softmax_backward_data.out


def reuse_memory(program: Program) -> Program:
    lives, rewriter = timeline.lives(program), Rewriter(program)
    named = program.gradients | program.returned_storages()
    for position, op in enumerate(program.ops):
        if _can_overwrite(op) and named.isdisjoint(op.touched):
            gradient = op.inputs[0]
            dies = gradient.storage in lives and lives[gradient.storage][1] == position
            if dies and not any(map(rewriter.is_replaced, op.inputs)):
                op = _overwriting(op, rewriter)
        rewriter.keep(op)
    return rewriter.result()


def _can_overwrite(op: Op) -> bool:
    if op.func is not FUNCTIONAL:
        return False
    gradient, output, dim, _ = op.filled(op.inputs)[0]
    result = op.outputs[0]
    return (
        gradient.storage is not output.storage
        and gradient.storage.size == result.storage.size
        and layout(gradient.example) == layout(result.example)
        and gradient.example.is_contiguous()
        and dim in (-1, gradient.example.dim() - 1)
    )


def _overwriting(op: Op, rewriter: Rewriter) -> Op:
    """The rewriter puts the operand's storage in place of the result's."""
    gradient, result = op.inputs[0], op.outputs[0]
    written = make_op(OVERWRITING, op.filled(op.inputs)[0], {"out": gradient}, [gradient])
    alias = Value(result.example, gradient.storage)
    rewriter.replace(result, alias)
    return op.changed(func=OVERWRITING, arguments=written.arguments, writes=written.writes, outputs=(alias,))
