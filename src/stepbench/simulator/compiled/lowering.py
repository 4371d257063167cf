"""Decompose the operators of compiled graphs into pointwise, reduction and extern nodes, as Inductor does.

    softmax, norms     statistics = reduction(x)         y = pointwise(x, statistics)
    their gradients    sums = reduction(dy, x)           dx = pointwise(dy, x, sums)
    dropout            mask = pointwise()                y = pointwise(x, mask)

Like the compiler, it computes equal pointwise results once, and drops copies that change nothing. An operator
that it does not know is extern, and so keeps its eager memory and time.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from stepbench.simulator.compiled import extern
from stepbench.simulator.compiled.calls import Entry
from stepbench.simulator.compiled.ir import Node, Value
from stepbench.simulator.memory.alloc_trace import Block
from stepbench.simulator.time.records import Operand, OpRecord

# Besides the operators that torch tags as pointwise. The partitioner may recompute the first set.
_RECOMPUTABLE = frozenset(
    """_to_copy copy fill zero full full_like ones ones_like zeros zeros_like new_full new_ones new_zeros
    scalar_tensor arange index index_select gather triu tril masked_fill floor_divide rsub gelu glu softplus
    hardswish hardsigmoid hardtanh leaky_relu elu mish""".split()  # noqa: SIM905
)
_NOT_RECOMPUTABLE = frozenset(
    """cat stack stepbench::join constant_pad_nd embedding repeat roll flip one_hot native_dropout_backward
    slice_backward select_backward gelu_backward glu_backward softplus_backward hardswish_backward
    hardsigmoid_backward hardtanh_backward leaky_relu_backward elu_backward mish_backward mse_loss_backward
    avg_pool2d avg_pool2d_backward upsample_nearest2d upsample_nearest2d_backward upsample_bilinear2d
    pixel_shuffle pixel_unshuffle""".split()  # noqa: SIM905
)
_RANDOM = frozenset({"rand", "rand_like", "randn", "randn_like", "randint", "bernoulli", "uniform", "normal"})
_REDUCTIONS = frozenset(
    """sum mean amax amin max min argmax argmin any all prod var std var_mean logsumexp linalg_vector_norm
    mse_loss""".split()  # noqa: SIM905
)
_FP32 = 4


class _Access(NamedTuple):
    """An operand on the GPU, with its allocation."""

    operand: Operand
    block: Block
    offset: int


@functools.cache
def _is_tagged_pointwise(name: str) -> bool:
    packet = None if "::" in name else getattr(torch.ops.aten, name, None)
    overloads = (getattr(packet, overload) for overload in packet.overloads()) if packet else ()
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


class Lowering:
    """Builds the nodes of a step's compiled graphs, from their operators in order."""

    def __init__(self, born: set[Block], escaping: set[Block]) -> None:
        """`born` has the blocks that compiled code makes, and `escaping` those that other code sees."""
        self.nodes: list[Node] = []
        self._born, self._escaping = born, escaping
        self._values: dict[Block, Value] = {}
        self._computed: dict[Hashable, Value] = {}

    def add(self, entry: Entry, workspaces: list[int]) -> None:
        """Add the nodes of one operator."""
        op = entry.op
        accesses = zip((*op.reads, *op.writes), entry.blocks, entry.offsets, strict=True)
        found = [_Access(operand, block, offset) if block else None for operand, block, offset in accesses]
        reads, writes = ([*filter(None, part)] for part in (found[: len(op.reads)], found[len(op.reads) :]))
        assert entry.graph
        self._graph, self._op = entry.graph, op
        name = op.name if op.name.endswith("__") else op.name.removesuffix("_")
        if op.kind != "kernel" or not writes:
            self._extern(reads, writes, workspaces)
        elif entry.graph.is_backward and (lowered := extern.autocast(op, entry.graph.autocast)):
            self._autocast_matmul(lowered, reads, writes[0])
        elif rule := _RULES.get(name):
            rule(self, reads, writes)
        elif name in _REDUCTIONS and len(reads) and reads[0].operand.numel > writes[0].operand.numel:
            for write in writes:
                self._reduce(self._read(reads), reads[0].operand, write, self._reduces_rows(reads[0].operand))
        elif name in _RANDOM or name in _NOT_RECOMPUTABLE:
            self._pointwise(self._read(reads), writes[0], is_recomputable=False)
        elif len(writes) == 1 and (name in _RECOMPUTABLE or _is_tagged_pointwise(name)):
            self._common(name, reads, writes[0])
        else:
            self._extern(reads, writes, workspaces)

    def finish(self) -> list[Node]:
        """Give each output its block, and return all the nodes."""
        for block in self._escaping:
            if value := self._values.get(block):
                value.block = block
        extern.use_channels_last(self.nodes)
        return self.nodes

    def _value(self, block: Block) -> Value:
        """Return what the block holds now. To other graphs, one graph's output is an input."""
        value = self._values.get(block)
        if value and value.producer and block in self._escaping and value.producer.graph is not self._graph:
            value.block, value = block, None
        if value is None:
            value = self._values[block] = Value(block.size, block=block)
        return value

    def _read(self, accesses: Sequence[_Access]) -> dict[Value, int]:
        found: dict[Value, int] = {}
        for operand, block, _ in dict.fromkeys(accesses):
            value = self._value(block)
            found[value] = min(found.get(value, 0) + operand.nbytes, value.nbytes)
        return found

    def _write(self, access: _Access, reads: dict[Value, int], in_place: bool = False) -> Value:
        """Return the block's next value. A write to a part of the block adds the rest to `reads`."""
        operand, block, _ = access
        value = Value(block.size)
        if block in self._values or block not in self._born:
            old = self._value(block)
            if in_place or old.block:
                value.overwrites, value.block = old, old.block
                reads.setdefault(old, 0)
            elif operand.nbytes < block.size:
                reads[old] = block.size
        self._values[block] = value
        return value

    def _pointwise(self, reads: dict[Value, int], result: _Access, is_recomputable: bool = True) -> Value:
        value = self._write(result, reads)
        return self._map(reads, value, result.operand.numel, is_recomputable and not value.overwrites)

    def _map(self, reads: dict[Value, int], value: Value, size: int, is_recomputable: bool) -> Value:
        node = Node("pointwise", self._graph, self._op, reads, [value], size, is_recomputable=is_recomputable)
        self.nodes.append(node)
        return value

    def _reduce(self, reads: dict[Value, int], over: Operand, result: _Access | int, by_row: bool) -> Value:
        """Add a reduction. `result` is where it goes, or how many fp32 numbers an intermediate one has."""
        count = result if isinstance(result, int) else result.operand.numel
        value = Value(_FP32 * count) if isinstance(result, int) else self._write(result, reads)
        node = Node("reduction", self._graph, self._op, reads, [value], over.numel, count, by_row)
        self.nodes.append(node)
        return value

    def _reduces_rows(self, source: Operand) -> bool:
        dims = self._op.arguments.get("dim", self._op.arguments.get("dims"))
        dims = (dims,) if isinstance(dims, int) else dims or ()
        return any(source.stride[dim] <= 1 and source.shape[dim] > 1 for dim in dims)

    def _common(self, name: str, reads: list[_Access], result: _Access) -> None:
        """Add a pointwise node, unless an earlier value of this graph is the same."""
        inputs, (written, block, _) = self._read(reads), result
        if block in self._values or block in self._escaping or block not in self._born:
            self._pointwise(inputs, result)
            return
        views = tuple((self._value(of), *operand[:3], offset) for operand, of, offset in reads)
        if name == "clone" and views[0][1:] == (*written[:3], 0) and views[0][0].nbytes == block.size:
            self._values[block] = views[0][0]
            return
        options = tuple(item for item in self._op.arguments.items() if not isinstance(item[1], Operand))
        key = (self._graph, name, views, options, written[:3])
        if key not in self._computed:
            self._computed[key] = self._pointwise(inputs, result)
        self._values[block] = self._computed[key]

    def _extern(self, reads: list[_Access], writes: list[_Access], workspaces: list[int]) -> None:
        op, inputs = self._op, self._read(reads)
        if padded := extern.padded(op):
            op, workspaces, inputs = padded, [], {}
            for access, operand in zip(reads, op.reads, strict=True):
                source = self._read([access])
                if operand != access.operand:
                    key = (self._graph, "padded", *source, access.offset, operand.nbytes)
                    if key not in self._computed:  # its transpose has the same padded buffer
                        self._computed[key] = self._map(source, Value(operand.nbytes), operand.numel, False)
                    source = {self._computed[key]: operand.nbytes}
                inputs |= source
        values = [self._write(access, inputs, in_place=True) for access in writes]
        self.nodes.append(Node("extern", self._graph, op, inputs, values, workspaces=workspaces))

    def _autocast_matmul(self, op: OpRecord, reads: list[_Access], result: _Access) -> None:
        """Lower a backward matmul that runs in 16 bits only when compiled, as the math SDPA kernel's do."""
        casts = [self._in_either_graph(read, read.operand.nbytes // 2) for read in reads]
        product = Value(op.writes[0].nbytes)
        self.nodes.append(Node("extern", self._graph, op, {cast: cast.nbytes for cast in casts}, [product]))
        self._pointwise({product: product.nbytes}, result)

    def _in_either_graph(self, access: _Access, nbytes: int) -> Value:
        """Add a pointwise node for a backward graph. The forward graph may run it, to save fewer bytes."""
        source, backward = self._read([access]), self._graph
        if producer := next(iter(source)).producer:
            self._graph = producer.graph
        value, self._graph = self._map(source, Value(nbytes), access.operand.numel, True), backward
        return value

    def _softmax(self, reads: list[_Access], writes: list[_Access]) -> None:
        """Lower a softmax, a log-softmax or the gradient of either."""
        over = reads[0].operand
        rows = over.numel // (over.shape[self._op.arguments["dim"]] if over.shape else 1)
        summed = reads[:1] if self._op.name.startswith("_log") else reads
        sums = self._reduce(self._read(summed), over, rows, self._reduces_rows(over))
        self._pointwise(self._read(reads) | {sums: sums.nbytes}, writes[0])

    def _norm(self, reads: list[_Access], writes: list[_Access]) -> None:
        """Lower a normalization, whose results are the output and then the statistics."""
        over, by_row = reads[0].operand, "batch" not in self._op.name
        found = [self._reduce(self._read(reads[:1]), over, write, by_row) for write in writes[1:]]
        self._pointwise(self._read(reads[:3]) | {value: value.nbytes for value in found}, writes[0])

    def _norm_backward(self, reads: list[_Access], writes: list[_Access]) -> None:
        over, by_row = reads[0].operand, "batch" not in self._op.name
        for write in writes:
            if write.operand.numel < over.numel:  # the gradient of the weight or the bias
                self._reduce(self._read(reads), over, write, by_row=False)
                continue
            statistics = self._op.arguments.get("rstd") or self._op.arguments["save_invstd"]
            sums = self._reduce(self._read(reads), over, statistics.numel, by_row)
            self._pointwise(self._read(reads) | {sums: sums.nbytes}, write)

    def _dropout(self, reads: list[_Access], writes: list[_Access]) -> None:
        mask = self._pointwise({}, writes[1], is_recomputable=False)
        self._pointwise(self._read(reads) | {mask: mask.nbytes}, writes[0])

    def _relu_backward(self, reads: list[_Access], writes: list[_Access]) -> None:
        """Lower it to a mask and a select."""
        mask = self._in_either_graph(reads[1], writes[0].operand.numel)
        self._pointwise(self._read(reads[:1]) | {mask: mask.nbytes}, writes[0])

    def _nll_loss(self, reads: list[_Access], writes: list[_Access]) -> None:
        """Lower the loss, which reads one score for each label."""
        labels = reads[1].operand
        scores = {self._value(reads[0].block): labels.numel * reads[0].operand.dtype.itemsize}
        self._reduce(scores | self._read(reads[1:]), labels, writes[0], by_row=False)
        self._reduce(self._read(reads[1:]), labels, writes[1], by_row=False)

    def _without_self(self, reads: list[_Access], writes: list[_Access]) -> None:
        """Lower a gradient that needs only the shape of its second argument."""
        self._pointwise(self._read([reads[0], *reads[2:]]), writes[0])

    def _max_pool(self, reads: list[_Access], writes: list[_Access]) -> None:
        """Lower max pooling, which saves one-byte offsets within the window in place of int64 indices."""
        self._pointwise(self._read(reads), writes[0], is_recomputable=False)
        offsets = self._pointwise(self._read(reads), writes[1], is_recomputable=False)
        offsets.nbytes = math.ceil(offsets.nbytes / writes[1].operand.dtype.itemsize)

    def _foreach_copy(self, reads: list[_Access], writes: list[_Access]) -> None:
        for source, write in zip(reads[-len(writes) :], writes, strict=True):
            self._pointwise(self._read([source]), write, is_recomputable=False)


_RULES: dict[str, Callable[[Lowering, list[_Access], list[_Access]], None]] = {
    **{f"_{log}softmax{part}": Lowering._softmax for log in ("", "log_") for part in ("", "_backward_data")},
    "_safe_softmax": Lowering._softmax,
    **{f"native_{kind}_norm": Lowering._norm for kind in ("layer", "group", "batch")},
    **{f"native_{kind}_norm_backward": Lowering._norm_backward for kind in ("layer", "group", "batch")},
    "native_dropout": Lowering._dropout,
    "threshold_backward": Lowering._relu_backward,
    "nll_loss_forward": Lowering._nll_loss,
    "nll_loss_backward": Lowering._without_self,
    "max_pool2d_with_indices": Lowering._max_pool,
    "_foreach_copy": Lowering._foreach_copy,
}
