"""Run code when the script imports a module, and no earlier.

Importing torch ourselves would be too early: the script may set environment variables first.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], object]) -> None:
    """Call `action` right after the module is first imported, or now if it already has been."""
    if name in sys.modules:
        action()
    elif waiting := [
        finder for finder in sys.meta_path if isinstance(finder, _Finder) and finder.name == name
    ]:
        waiting[0].actions.append(action)
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    """An import hook that delegates to the normal finders, and wraps the loader that they return."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name, self.actions = name, [action]
        self._asking = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self._asking:
            return None
        self._asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking = False
        if spec and spec.loader:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        """Run the actions, in their order, once the loader has executed the module.

        Finding the module is not enough: libraries look torch up just to learn whether it is installed.
        """

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                for action in self.actions:
                    action()

        loader.exec_module = exec_module
