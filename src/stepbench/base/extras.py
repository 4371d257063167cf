"""Libraries that only some features need."""

import importlib
from typing import Any

from stepbench.base.errors import StepbenchError, UsageError, summary


def import_extra(
    name: str, purpose: str, error_class: type[StepbenchError] = UsageError, package: str | None = None
) -> Any:
    """Import an optional library, or raise an error that says what needs it and how to install it.

    `package` is its name on PyPI, if that is not `name`.
    """
    package = package or name
    # The library's own name is given, since stepbench is not on PyPI and has no extras there.
    try:
        return importlib.import_module(name)
    except Exception as error:  # a build for another torch or CUDA may raise anything
        if isinstance(error, ModuleNotFoundError) and error.name in (name, name.partition(".")[0]):
            raise error_class(f"{purpose} needs {package}: pip install {package}") from None
        raise error_class(
            f"{purpose} needs {package}, which fails to import ({summary(error, 200)}): "
            f"pip install -U {package}"
        ) from error
