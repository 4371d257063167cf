"""Averaging gradients over the ranks, as operators of the trace.

They are recorded when the step first looks at a gradient, so micro-batches need no care, and then moved
back into the latest backward pass.
"""

from collections import Counter

import torch
from torch import Tensor

from stepbench.fast import buckets
from stepbench.fast.replicas import Replicas
from stepbench.graph.program import Op, Storage
from stepbench.graph.recorder import Recorder

MODULE = "(communication)"


class Averaging:
    def __init__(self, replicas: Replicas, recorder: Recorder) -> None:
        self._replicas, self._recorder = replicas, recorder
        self._numbers = {weight: number for number, weight in enumerate(replicas.weights())}
        self._is_due = False
        self._averaged: dict[Tensor, Tensor] = {}  # the gradients that the step has been given
        self.sent: list[object] = []  # what each all-reduce holds. All ranks must agree on it

    def after_backward(self) -> None:
        self._is_due = True
        # The step may have kept those, and can then use them without asking for `.grad`.
        if any(weight.grad is gradient for weight, gradient in self._averaged.items()):
            self.settle()

    def before_update(self, weights: list[Tensor]) -> None:
        self.settle()
        if any(w.grad is not None and w in self._numbers and w not in self._averaged for w in weights):
            self._recorder.refuse("updates with gradients that no backward() made, so they are not averaged.")
        self._averaged = {weight: found for weight, found in self._averaged.items() if weight.grad is found}

    def settle(self) -> None:
        """Before the step sees a gradient."""
        if not self._is_due:
            return
        self._is_due = False
        with torch._C.DisableTorchFunction(), torch.no_grad():
            self._average(
                {w: w.grad for w in self._numbers if w in self._recorder.leaves and w.grad is not None}
            )

    def _average(self, gradients: dict[Tensor, Tensor]) -> None:
        program = self._recorder.program
        ops = list(program.ops)
        end = max((at + 1 for at, op in enumerate(ops) if op.phase == "backward"), default=len(ops))
        start = max((at + 1 for at in range(end) if ops[at].phase != "backward"), default=0)
        last_use = {storage: at + 1 for at in range(start, end) for storage in ops[at].touched}
        storages = {weight: self._storage(gradient) for weight, gradient in gradients.items()}
        ready = {weight: last_use.get(storage, start) for weight, storage in storages.items()}
        holders = Counter(storages.values())

        starts: dict[int, list[Op]] = {}
        waits: list[Op] = []
        for bucket in buckets.fill(sorted(ready, key=ready.__getitem__), self._replicas.bucket_bytes):
            with self._recorder.aside():
                strides = list(map(buckets.strides_for, bucket))
            self.sent.append(
                [(self._numbers[w], w.dtype, w.shape, own) for w, own in zip(bucket, strides, strict=True)]
            )
            parts = [buckets.flatten(gradients[w], own) for w, own in zip(bucket, strides, strict=True)]
            flat = parts[0] if len(parts) == holders[storages[bucket[0]]] == 1 else torch.cat(parts)
            self._start(flat)
            starts.setdefault(max(ready[weight] for weight in bucket), []).extend(self._taken(len(ops)))
            self._recorder.record_in_place(torch.ops._c10d_functional.wait_tensor.default, flat)
            for weight, mean in zip(bucket, buckets.unpack(flat, bucket, strides), strict=True):
                if gradients[weight] is self._averaged.get(weight):
                    gradients[weight].copy_(mean)
                else:
                    weight.grad = self._averaged[weight] = mean
            waits += self._taken(len(ops))
        starts.setdefault(end, []).extend(waits)
        for position in sorted(starts, reverse=True):
            program.ops[position:position] = starts[position]

    def _start(self, flat: Tensor) -> None:
        flat.div_(self._replicas.size)  # first, or a sum in fp16 could overflow
        all_reduce = torch.ops._c10d_functional.all_reduce_.default
        self._recorder.record_in_place(all_reduce, flat, "sum", self._replicas.group.group_name)
        self._recorder.program.gradients.add(self._storage(flat))

    def _storage(self, tensor: Tensor) -> Storage:
        with self._recorder.aside():
            return self._recorder.value_of(tensor).storage

    def _taken(self, position: int) -> list[Op]:
        """The operators from there on, out of the program."""
        ops = self._recorder.program.ops
        taken, ops[position:] = ops[position:], []
        for op in taken:
            op.phase, op.module, op.role = "backward", MODULE, "communicate"
        return taken
