"""Where the weights' updates run: each as soon as its gradient is ready, and several in one kernel."""

import itertools
from collections.abc import Hashable, Iterator

from stepbench.graph.program import Op, Program, Storage, Value, before, make_op

# One launch of the fused kernels takes 320 blocks of 65,536 weights. Fewer would leave the GPU idle.
_GPU_LAUNCH = 320 * 65_536
_MOST_JOINED = 3 * _GPU_LAUNCH  # so that a joined update can be measured beside the model


def _kind(op: Op) -> Hashable:
    """Equal for fused updates that one call can make. None for other operators."""
    if op.role != "update" or "lr" not in op.arguments[1]:
        return None
    args, kwargs = op.filled(op.inputs)
    return op.func, args[0][0].example.dtype, tuple(kwargs.items())


def _weight(op: Op) -> Value:
    return op.inputs[0]


def update_early(program: Program) -> Program:
    """Clipping and loss scaling make every update wait for all gradients, so those stay where they are."""
    ops: list[Op] = []
    backward: list[Op] = []
    for phase, grouped in itertools.groupby(program.ops, lambda op: op.phase):
        run = list(grouped)
        if phase == "optimizer" and backward:
            if any(_kind(op) for op, _ in _earliest(backward, run)):
                backward = _waiting_early(backward)
            ready = dict(_earliest(backward, run))
            after = _in_buckets(ready, _GPU_LAUNCH if program.device.type == "cuda" else 0)
            del ops[-len(backward) :]
            for position, op in enumerate(backward):
                ops += [one.changed(slot=before(op)["slot"]) for one in after.get(position, ())] + [op]
            run = [op for op in run if op not in ready]
        ops += run
        backward = run if phase == "backward" else []
    return program.with_ops(ops)


def _waiting_early(backward: list[Op]) -> list[Op]:
    """A bucket's updates need its all-reduce. That is given until the next bucket is under way."""
    first = next((at for at, op in enumerate(backward) if op.is_wait), len(backward))
    waits: list[list[Op]] = []  # each with the operators that take its bucket apart
    for op in itertools.takewhile(lambda op: op.role == "communicate", backward[first:]):
        if op.is_wait:
            waits.append([])
        waits[-1].append(op)
    started = [at + 1 for at, op in enumerate(backward[:first]) if op.is_collective]
    due = {at: wait for at, wait in zip(started[1:], waits, strict=False) if at < first}
    moved, ops = {op for wait in due.values() for op in wait}, []
    for position, op in enumerate(backward):
        ops += [one.changed(slot=before(op)["slot"]) for one in due.get(position, ())]
        ops += [op] * (op not in moved)
    return ops


def _earliest(backward: list[Op], updating: list[Op]) -> Iterator[tuple[Op, int]]:
    """Each update that can move, and the position in the backward pass before which it can run."""
    free = {storage: position + 1 for position, op in enumerate(backward) for storage in op.touched}
    waiting: set[Storage] = set()  # what the operators that stay touch
    changing: set[Storage] = set()
    updated: set[Storage] = set()
    for op in updating:
        moves = (
            waiting.isdisjoint(op.written)
            and changing.isdisjoint(op.touched)
            and updated.isdisjoint(op.written)
        )
        if op.role == "update" and moves:
            position = max(free.get(storage, 0) for storage in op.touched)
            free.update(dict.fromkeys(op.written, position))
            updated.update(op.written if _kind(op) else ())
            yield op, position
        else:
            waiting.update(op.touched)
            changing.update(op.written, (value.storage for value in op.outputs))


def _in_buckets(ready: dict[Op, int], least: int) -> dict[int, list[Op]]:
    after: dict[int, list[Op]] = {}
    filling: dict[Hashable, list[Op]] = {}
    for op in sorted(ready, key=ready.__getitem__):
        bucket = filling.setdefault(_kind(op), [])
        bucket.append(op)
        if _kind(op) is None or sum(_weight(one).example.numel() for one in bucket) >= least:
            after.setdefault(ready[op], []).extend(filling.pop(_kind(op)))
    for bucket in filling.values():
        after.setdefault(ready[bucket[-1]], []).extend(bucket)
    return after


def join_updates(program: Program) -> Program:
    ops: list[Op] = []
    for kind, grouped in itertools.groupby(program.ops, _kind):
        run = list(grouped)
        ops += run if kind is None else map(_joined, _batches(run))
    return program.with_ops(ops)


def _batches(updates: list[Op]) -> Iterator[list[Op]]:
    batch: dict[Value, Op] = {}
    count = 0
    for op in updates:
        size = _weight(op).example.numel()
        if batch and (_weight(op) in batch or count + size > _MOST_JOINED):
            yield list(batch.values())
            batch, count = {}, 0
        batch[_weight(op)], count = op, count + size
    yield list(batch.values())


def _joined(ops: list[Op]) -> Op:
    first = ops[0]
    if len(ops) == 1:
        return first
    lists = zip(*(op.filled(op.inputs)[0] for op in ops), strict=True)
    return make_op(
        first.func,
        [list(itertools.chain.from_iterable(parts)) for parts in lists],
        first.filled(first.inputs)[1],
        [op.inputs[position] for op in ops for position in op.writes],
        phase=first.phase,
        module=first.module,
        role=first.role,
        slot=first.slot,
        origins=tuple(ops),
    )
