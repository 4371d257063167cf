"""Averaging an update's gradients over the ranks, after its passes and outside any graph."""

import torch
import torch.distributed as dist
from torch import Tensor

from stepbench.fast import buckets
from stepbench.fast.gradients import ByWeight
from stepbench.fast.replicas import Replicas

_NONE, _SPARSE, _DENSE = range(3)


def average(gradients: ByWeight, replicas: Replicas) -> None:
    """A weight that only some ranks have used counts as zero on the others. One that none has keeps None."""
    kinds = _kinds([weight for weight in replicas.weights() if weight.requires_grad], gradients, replicas)
    dense = [weight for weight, kind in kinds.items() if kind == _DENSE]
    pending = []
    for bucket in buckets.fill(dense, replicas.bucket_bytes):
        strides = list(map(buckets.strides_for, bucket))
        flat = torch.cat(
            [
                buckets.flatten(gradients.pop(w), own) if w in gradients else w.new_zeros(w.numel())
                for w, own in zip(bucket, strides, strict=True)
            ]
        )
        # Divided first, or a sum in fp16 could overflow.
        pending.append(dist.all_reduce(flat.div_(replicas.size), group=replicas.group, async_op=True))
        gradients.update(zip(bucket, buckets.unpack(flat, bucket, strides), strict=True))
    for weight in (weight for weight, kind in kinds.items() if kind == _SPARSE):
        rows = gradients[weight] if weight in gradients else torch.zeros_like(weight).to_sparse(1)
        gradients[weight] = rows / replicas.size
        pending.append(dist.all_reduce(gradients[weight], group=replicas.group, async_op=True))
    for work in pending:
        work.wait()


def _kinds(weights: list[Tensor], gradients: ByWeight, replicas: Replicas) -> dict[Tensor, int]:
    """The densest gradient that any rank has for each weight."""
    own = [_NONE if w not in gradients else _SPARSE if gradients[w].is_sparse else _DENSE for w in weights]
    device, knows = weights[0].device, set(own) == {_DENSE}
    # A rank that has every gradient knows the answer, and need not wait for its GPU.
    shared = torch.full((len(own),), _DENSE, device=device) if knows else torch.tensor(own, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX, replicas.group)
    kinds = dict(zip(weights, own if knows else shared.tolist(), strict=True))
    for weight, kind in zip(weights, own, strict=True):
        if kind == _SPARSE and kinds[weight] == _DENSE:
            gradients[weight] = gradients[weight].to_dense()
    return kinds
