"""Put compiled graphs' kernels and buffers in place of the eager operators and allocations.

A graph runs as a whole, where its last eager operator was. So the gradients of its parameters are accumulated
only after it. A buffer is allocated by the first kernel that uses it, and is freed after the last, unless
Python holds it for longer. What a CUDA graph allocates comes from a private pool.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from stepbench.simulator.compiled import fusion
from stepbench.simulator.compiled.calls import Entry, Graph
from stepbench.simulator.compiled.ir import Node, Value
from stepbench.simulator.compiled.lowering import Lowering
from stepbench.simulator.compiled.partition import partition
from stepbench.simulator.memory.alloc_trace import GRAPH_POOL, Block, Change, Event
from stepbench.simulator.time.records import Operand, OpRecord, Phase

_Item = Event | Entry
_CALL, _REPLAY = "inductor::call", "inductor::replay"  # the host's work before a graph runs
_SERIALS = itertools.count(-1, -1)  # for the operands of generated kernels


class _Launch(NamedTuple):
    """An operator of the new trace. Without `op`, it only keeps its blocks alive."""

    op: OpRecord | None
    blocks: Sequence[Block]
    replay: object | None  # the same for all launches of one CUDA graph
    workspaces: Sequence[int] = ()
    origin: int = 0  # the id of the eager record whose place it takes


def rewrite(
    events: Sequence[Event], entries: Sequence[Entry], phases: Sequence[Phase]
) -> tuple[list[Event], list[Phase]]:
    """Return the compiled step's allocations, and `phases` with its operators."""
    if not any(entry.graph or entry.capture for entry in entries):
        return list(events), list(phases)
    eager = _Eager(_interleaved(events, entries))
    lowering = Lowering(set(eager.born), eager.escaping)
    for index, entry in enumerate(eager.items):
        if isinstance(entry, Entry) and entry.graph and entry.op.kind not in ("host", "module"):
            lowering.add(entry, eager.workspaces[index])
    buffers = _Buffers(
        partition(lowering.finish(), eager.allocated), eager.unread, torch.cpu.current_stream()
    )
    order = list(_in_compiled_order(eager, buffers))
    operators = {id(entry.op): list[OpRecord]() for entry in entries} | _operators(order)
    phases = [p._replace(ops=[new for op in p.ops for new in operators.get(id(op), [op])]) for p in phases]
    return list(_events(order, eager, buffers.made)), phases


def _interleaved(events: Sequence[Event], entries: Sequence[Entry]) -> list[_Item]:
    items: list[_Item] = []
    done = 0
    for entry in entries:
        items += [*events[done : entry.position], entry]
        done = max(done, entry.position)
    return [*items, *events[done:]]


class _Eager:
    """What the eager trace says about the graphs and their blocks."""

    def __init__(self, items: list[_Item]) -> None:
        self.items = items
        self.allocated = {item.block for item in items if isinstance(item, Change) and item.allocated}
        self.spans: dict[Graph, tuple[int, int]] = {}  # the indices of its first and last item
        self.born: dict[Block, Graph] = {}  # by the graph that first writes them
        self.escaping: set[Block] = set()  # those of them that code outside the graph sees
        self.workspaces: defaultdict[int, list[int]] = defaultdict(list)  # by the operator's index
        self.dropped: set[Block] = set()  # these allocations do not happen, or are made anew
        self.held_by_autograd: set[Block] = set()  # freed by a backward graph's eager nodes
        self.unread: set[Block] = set()  # floats that a graph writes, and nothing outside it reads
        self._find_lifetimes(self._find_uses())

    def _find_uses(self) -> set[Block]:
        """Find the spans and where blocks are born. Return the blocks that any operator uses."""
        used: set[Block] = set()
        for index, entry in enumerate(self.items):
            if not isinstance(entry, Entry):
                continue
            if graph := entry.graph:
                self.spans[graph] = self.spans.get(graph, (index,))[0], index
            for at, block in enumerate(entry.blocks):
                if block is None or (entry.op.name == "_foreach_copy" and at < len(entry.op.writes)):
                    continue
                if graph and block not in used and block in self.allocated and at >= len(entry.op.reads):
                    self.born[block] = graph
                    is_float = entry.op.writes[at - len(entry.op.reads)].dtype.is_floating_point
                    self.unread |= {block} if is_float else set()
                elif (home := self.born.get(block, graph)) is not graph:
                    is_saved = graph and home and graph.is_backward and not home.is_backward
                    self.escaping |= set() if is_saved else {block}
                    self.unread -= set() if is_saved else {block}
                used.add(block)
        return used

    def _find_lifetimes(self, used: set[Block]) -> None:
        inside: list[Graph | None] = [None] * len(self.items)
        for graph, (first, last) in self.spans.items():  # a checkpoint's forward graph lies in a backward one
            while graph.is_backward and last + 1 < len(inside) and _is_free(self.items[last + 1]):
                last += 1
            inside[first : last + 1] = [graph] * (last + 1 - first)
        pending: list[Block] = []
        unused_inside: set[Block] = set()
        held = set(self.born)
        for index, (item, around) in enumerate(zip(self.items, inside, strict=True)):
            if isinstance(item, Entry):
                self.workspaces[index] = [block.size for block in pending if block in self.dropped]
                pending = []
            elif isinstance(item, Change) and around:
                block = item.block
                if item.allocated and block not in used:
                    pending.append(block)
                    unused_inside.add(block)
                elif not item.allocated:
                    self.dropped |= {block} & unused_inside
                    self.held_by_autograd |= {block} if around.is_backward else set()
                    held -= {block} if around.is_backward or around is self.born.get(block) else set()
        self.escaping |= held
        self.dropped |= self.born.keys() - self.escaping


def _is_free(item: _Item) -> bool:
    return isinstance(item, Change) and not item.allocated


class _Buffers:
    """Fuses each graph, and gives every value that reaches memory a block."""

    def __init__(self, graphs: dict[Graph, list[Node]], unread: set[Block], stream: Hashable) -> None:
        self._unread, self._stream = unread, stream
        self.made: set[Block] = set()
        self._blocks: dict[Value, Block] = {}
        self._kernels: dict[Graph, list[fusion.Kernel]] = {}
        values = (value for nodes in graphs.values() for node in nodes for value in node.writes)
        self._outputs = {value for value in values if value.block}
        for graph in sorted(graphs, key=lambda graph: not graph.is_backward):
            nodes = fusion.live_nodes(graphs[graph], self._outputs)
            self._kernels[graph] = fusion.fuse(nodes, self._outputs)
            reads = (value for kernel in self._kernels[graph] for value in kernel.reads)
            self._outputs |= {v for v in reads if v.producer and v.producer.graph is not graph}
        for value in self._outputs:
            if block := value.block:
                while value.overwrites and not value.overwrites.block:
                    value = value.overwrites
                self._blocks[value] = block

    def launches(self, graph: Graph, replay: object | None) -> Iterator[_Launch]:
        """Yield the launches of one run of the graph."""
        kernels = self._kernels.get(graph, [])
        last_read = {value: kernel for kernel in kernels for value in kernel.reads}
        inputs = [value for value in last_read if not value.producer or value.producer.graph is not graph]
        yield _Launch(
            OpRecord(_REPLAY if graph.is_replayed else _CALL, "host", {"inputs": len(inputs)}), (), replay
        )
        outputs = self._seen_outside(graph.forward) if graph.forward else []
        # Autograd makes zeros for the gradient of an output that has none, such as the logits beside a loss.
        zeros = self._like([block for block in outputs if block in self._unread])
        yield _Launch(_filling(zeros), zeros, None if graph.is_replayed else replay)
        copies = self._like(outputs) if graph.is_replayed else []  # a CUDA graph reads fixed buffers
        yield _Launch(None, copies, replay)
        for kernel in kernels:
            node = kernel.nodes[0]
            dying = [value for value in kernel.reads if last_read[value] is kernel and node.kind != "extern"]
            for value in kernel.writes:
                self._place(value, dying, graph, node.op.module)
            blocks = [self._block(value) for value in (*kernel.reads, *kernel.writes)]
            for op in _records(kernel):
                yield _Launch(op, blocks, replay, node.workspaces)
        results = (value for kernel in kernels for value in kernel.writes if value in self._outputs)
        kept = [*results, *(() if graph.is_backward else inputs)]
        yield _Launch(None, [*map(self._block, kept), *copies, *zeros], replay)

    def _seen_outside(self, graph: Graph) -> list[Block]:
        written = (value for kernel in self._kernels.get(graph, ()) for value in kernel.writes)
        return [value.block for value in written if value.block and not value.overwrites]

    def _like(self, blocks: Sequence[Block]) -> list[Block]:
        """Return a new block of each one's size."""
        made = [Block(block.size, "", stream=self._stream) for block in blocks]
        self.made.update(made)
        return made

    def _block(self, value: Value) -> Block:
        return value.block or self._blocks[value]

    def _place(self, value: Value, dying: list[Value], graph: Graph, module: str) -> None:
        """Give the value a block: that of an input of the same size which dies here, or else a new one."""
        if value.block or value in self._blocks:
            return
        if value.overwrites:
            self._blocks[value] = self._block(value.overwrites)
            return
        for source in dying:
            is_free = graph.is_backward or source not in self._outputs
            if source.nbytes == value.nbytes and is_free and self._block(source) in self.made:
                dying.remove(source)
                self._blocks[value] = self._block(source)
                break
        else:
            self._blocks[value] = Block(value.nbytes, module, stream=self._stream)
            self.made.add(self._blocks[value])
        if value in self._outputs and not graph.is_backward:
            self._blocks[value].kind = "activations"


def _records(kernel: fusion.Kernel) -> Iterator[OpRecord]:
    """Yield the kernel's record. A reduction down columns has a second kernel, which adds up the parts."""
    first, reduction = kernel.nodes[0], kernel.reduction
    if first.kind == "extern":
        yield dataclasses.replace(first.op, syncs=False, launcher="inductor")
        return

    def record(reads: Sequence[int], writes: Sequence[int]) -> OpRecord:
        read, written = (tuple(map(_flat, counts)) for counts in (reads, writes))
        where: dict[str, Any] = {"module": first.op.module, "stream": first.op.stream, "launcher": "inductor"}
        return OpRecord("inductor::fused", "kernel", {}, read, written, **where)

    written = [value.nbytes for value in kernel.writes]
    yield record(list(kernel.reads.values()), written)
    if reduction and not reduction.by_row:
        yield record(written, written)


def _filling(blocks: Sequence[Block]) -> OpRecord | None:
    written = _flat(sum(block.size for block in blocks))
    return OpRecord("zero_", "kernel", {}, (), (written,)) if blocks else None


def _flat(nbytes: int) -> Operand:
    return Operand((nbytes,), (1,), torch.uint8, next(_SERIALS))


def _in_compiled_order(eager: _Eager, buffers: _Buffers) -> Iterator[Event | _Launch]:
    """Yield the eager trace with each graph's launches in place of its operators."""
    running: list[Graph] = []
    postponed: list[_Launch] = []
    origin = 0
    for index, item in enumerate(eager.items):
        if not isinstance(item, Entry):
            yield item
            continue
        origin, launches = id(item.op) if item.op.name else origin, list[_Launch]()
        if graph := item.graph:
            first, last = eager.spans[graph]
            running += [graph] if index == first else []
            if index == last:
                running.remove(graph)
                launches += buffers.launches(graph, item.capture or (graph if graph.is_replayed else None))
                launches.append(_Launch(None, (), item.capture))
        else:
            launch = _Launch(item.op if item.op.name else None, [*filter(None, item.blocks)], item.capture)
            (postponed if running and item.accumulates_grad else launches).append(launch)
        if not running:
            launches, postponed = launches + postponed, []
        yield from (launch._replace(origin=origin) for launch in launches)


def _events(order: Sequence[Event | _Launch], eager: _Eager, made: set[Block]) -> Iterator[Event]:
    """Yield the allocations and frees around the launches."""
    launches = [item for item in order if isinstance(item, _Launch)]
    last_use = {block: launch for launch in launches for block in launch.blocks}
    unborn = made | eager.escaping
    released = made | (eager.held_by_autograd & last_use.keys())  # to be freed after their last use
    finished: set[Block] = set()
    in_pool = False

    def allocation(block: Block) -> Change:
        block.stream = GRAPH_POOL if in_pool and not block.outlives_graph else block.stream
        return Change(block, True)

    for item in order:
        if isinstance(item, _Launch):
            in_pool, blocks = item.replay is not None, list(dict.fromkeys(item.blocks))
            workspaces = [Block(size, "", stream=blocks[-1].stream) for size in item.workspaces]
            yield from map(allocation, [*filter(unborn.__contains__, blocks), *workspaces])
            unborn.difference_update(blocks)
            finished.update(ending := [block for block in blocks if last_use[block] is item])
            yield from (
                Change(block, False) for block in (*workspaces, *filter(released.__contains__, ending))
            )
        elif isinstance(item, str):
            yield item
        elif item.block in eager.dropped or (item.allocated and item.block in eager.escaping):
            continue
        elif item.allocated:
            yield allocation(item.block)
        elif item.block in last_use and item.block not in finished:
            released.add(item.block)
        elif item.block not in released and item.block not in unborn:
            yield item


def _operators(order: Sequence[Event | _Launch]) -> dict[int, list[OpRecord]]:
    """Return the records by their origin. The host launches a CUDA graph once, in place of its kernels."""
    found: defaultdict[int, list[OpRecord]] = defaultdict(list)
    launches = (item for item in order if isinstance(item, _Launch) and item.op)
    for replay, run in itertools.groupby(launches, lambda launch: launch.replay):
        counted = {"kernels": 0}
        for launch in run:
            assert launch.op
            if replay is None or (launch.op.name == _REPLAY and isinstance(replay, Graph)):
                found[launch.origin].append(launch.op)
            elif launch.op.kind not in ("host", "module"):
                if not counted["kernels"]:
                    found[launch.origin].append(OpRecord("cuda::graph_launch", "host", counted))
                found[launch.origin].append(dataclasses.replace(launch.op, launcher="graph", syncs=False))
                counted["kernels"] += 1
    return found
