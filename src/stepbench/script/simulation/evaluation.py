"""Find signs that a script evaluates its model, before it has done so."""

import ast
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from stepbench.base.folders import imported_user_files

_OF_TRAINERS = frozenset({"evaluate", "predict", "validate", "test"})
_EVALUATING = _OF_TRAINERS | {"eval"}
_WITHOUT_GRADIENTS = frozenset({"no_grad", "inference_mode"})


class EvaluationSites:
    """The lines of the user's code that look like evaluation, and have not run."""

    def __init__(self) -> None:
        self._reached: set[tuple[str, int]] = set()
        self._found: dict[str, list[ast.expr | ast.stmt]] = {}

    def note_stack(self) -> None:
        """Note that all the lines on the stack have been reached."""
        frame = sys._getframe(1)
        while frame.f_back:
            frame = frame.f_back
            self._reached.add((frame.f_code.co_filename, frame.f_lineno))

    def first_unreached(self, of_trainers: bool) -> str | None:
        """Return the first such line, as `train.py:12`.

        It is a call such as `trainer.predict()` with `of_trainers`, and otherwise evaluation by hand.
        """
        for file in _own_files():
            if file not in self._found:
                self._found[file] = list(_sites(file))
            for node in self._found[file]:
                lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
                is_of_trainer = _method(node) in _OF_TRAINERS
                if is_of_trainer == of_trainers and not any((file, line) in self._reached for line in lines):
                    return f"{Path(file).name}:{node.lineno}"
        return None


def _method(node: ast.AST) -> str | None:
    return getattr(node.func, "attr", None) if isinstance(node, ast.Call) else None


def _own_files() -> list[str]:
    """Return the script and the user's modules. At exit, Python no longer names the script's file."""
    script = sys.modules["__main__"].__dict__.get("__file__") or str(Path(sys.argv[0]).absolute())
    return list(dict.fromkeys([script, *imported_user_files()]))


def _sites(file: str) -> Iterator[ast.expr | ast.stmt]:
    """Yield calls such as `model.eval()`, and the blocks without gradients that call something by name."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(Path(file).read_bytes())):
            if isinstance(node, ast.Call) and _method(node) in _EVALUATING:
                yield node
            elif isinstance(node, ast.With | ast.FunctionDef):
                heads = node.decorator_list if isinstance(node, ast.FunctionDef) else node.items
                names = {getattr(part, "attr", None) for head in heads for part in ast.walk(head)}
                if names & _WITHOUT_GRADIENTS and any(map(_calls_model, ast.walk(node))):
                    yield node


def _calls_model(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).lower().endswith(
        ("model", "net", "generate")
    )
