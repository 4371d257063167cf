"""Find signs that a script evaluates its model or trains on, before it has done so."""

import ast
import builtins
import functools
import sys
from collections.abc import Iterable, Iterator

import torch

from stepbench.script.simulation import own_code
from stepbench.script.simulation.own_code import Line, Site, calls_in, name_of

_OF_TRAINERS = frozenset({"evaluate", "predict", "validate", "test"})
_WITHOUT_GRADIENTS = frozenset({"no_grad", "inference_mode"})
_TRAINING = frozenset({"train", "fit"})
# The names of calls that cannot be a model's, such as `len`, `items` and `copy_`.
_RUN_NO_MODEL = frozenset().union(
    *map(dir, (builtins, dict, list, str, torch, torch.Tensor, torch.nn.Module, torch.nn.init))
) - {"forward"}


class UnreachedSites:
    """The lines of the user's code that look like they would use the GPU, and have not run."""

    def __init__(self) -> None:
        self.reached: set[Line] = set()
        self.training: list[Line] = []  # the stack at the latest training call of a model

    def note_stack(self) -> None:
        """Note that all the lines on the stack have been reached."""
        self.reached.update(own_code.stack())

    def note_no_grad(self, depth: int) -> None:
        """Note the `with` statement or the decorator that has turned gradients off, so many frames up."""
        frame = sys._getframe(depth + 1)
        self.reached.add((frame.f_code.co_filename, frame.f_lineno))
        is_decorator = frame.f_code.co_name in ("decorate_context", "generator_context")
        if code := is_decorator and getattr(frame.f_locals.get("func"), "__code__", None):
            self.reached.add((code.co_filename, code.co_firstlineno))

    def evaluation(self, of_trainers: bool) -> Site | None:
        """The first call such as `trainer.predict()` with `of_trainers`, or else of evaluation by hand."""
        own = tuple(own_code.files())
        return self._first(_calls_of(_OF_TRAINERS, own) if of_trainers else _evaluation_by_hand(own))

    def later_stage(self) -> Site | None:
        """The first call after the training's own that makes a DataLoader, or trains again."""
        return self._first(_later_stages(tuple(self.training)))

    def _first(self, sites: Iterable[Site]) -> Site | None:
        return next((site for site in sites if not site.has_any(self.reached)), None)


@functools.cache
def _calls_of(methods: frozenset[str], own: tuple[str, ...]) -> list[Site]:
    calls = ((file, call) for file in own for call in calls_in(own_code.tree(file)))
    return [Site.of(file, call) for file, call in calls if getattr(call.func, "attr", None) in methods]


@functools.cache
def _evaluation_by_hand(own: tuple[str, ...]) -> list[Site]:
    """Calls of `eval()`, and the blocks without gradients that call a model, or something that may."""
    sites = list(_calls_of(frozenset({"eval"}), own))
    used = {node for _, node in own_code.used_nodes(own)}
    nodes = [(file, node) for file in own for node in ast.walk(own_code.tree(file))]
    for file, node in nodes:
        if isinstance(node, ast.With | ast.FunctionDef):
            heads = node.decorator_list if isinstance(node, ast.FunctionDef) else node.items
            if any(name_of(part) in _WITHOUT_GRADIENTS for head in heads for part in ast.walk(head)):
                sites += _block_sites(file, node, node in used)
    return sites


def _block_sites(file: str, node: ast.With | ast.FunctionDef, is_used: bool) -> Iterator[Site]:
    """A call that is named like a model must be reached itself. For any other, entering the block will do."""
    calls = [call for statement in node.body for call in calls_in(statement)]
    body = Site.of(file, node)._replace(first=node.body[0].lineno)
    if any(ast.unparse(call.func).lower().endswith(("model", "net", "generate")) for call in calls):
        yield body
    elif is_used and any(name_of(call) not in _RUN_NO_MODEL for call in calls):
        yield body._replace(first=min(head.lineno for head in (node, *getattr(node, "decorator_list", ()))))


@functools.lru_cache(maxsize=64)
def _later_stages(training: tuple[Line, ...]) -> list[Site]:
    def makes_loader(call: ast.Call) -> bool:
        return name_of(call) == "DataLoader"

    making_loaders = own_code.functions_that(makes_loader)
    again = _TRAINING | own_code.functions_that(lambda call: name_of(call) in ("backward", *_TRAINING))
    sites = []
    for place in own_code.places(training):
        running = again.intersection(map(name_of, calls_in(place.statement)))
        for statement in place.following:
            calls = () if isinstance(statement, own_code.Function | ast.ClassDef) else calls_in(statement)
            sites += [
                Site.of(place.file, call)
                for call in calls
                if makes_loader(call) or name_of(call) in making_loaders | running
            ]
    return sites
