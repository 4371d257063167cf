"""Reading the options in a --config file."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

import yaml

from stepbench.base import parse
from stepbench.base.errors import UsageError, summary, unknown
from stepbench.base.files import read_text
from stepbench.base.limits import DEEPEST, MAX_YAML_VALUES, TYPED_FILE_BYTES, BeyondLimit, too_deep
from stepbench.base.script_command import value_of

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """A YAML loader that reads numbers as users mean them.

    To PyYAML, 1e-4 is text, 010 is 8, and 1:30 is 90.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":bool", ":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?(0|[1-9][0-9_]*)$"), "+-0123456789")
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(f"{parse.FRACTION}$"), "+-.0123456789")


def read_config(path: Path, known: Collection[str], set_as_typed: bool = False) -> dict[str, Any]:
    """Return the file's options by their Python names. A key that is not in `known` is a usage error.

    With `set_as_typed`, values of `set` such as `no` and `1.10` stay text, as a script must get them.
    """
    if not (text := read_text(path, TYPED_FILE_BYTES)).strip():
        raise UsageError(f"{path} is empty.")
    content = _parse(text, path, set_as_typed)
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold lines of the form `batch: [4, 8]`.")
    options = {}
    for key, value in content.items():
        name = parse.word(key).lstrip("-").replace("-", "_")
        name = "models" if name == "model" else name
        if name not in known:
            raise UsageError(f"{path}: {unknown('key', key, known)}")
        if name in options:
            raise UsageError(f"{path} gives {name} twice.")
        if value is not None:
            options[name] = value
    return options


def _parse(text: str, path: Path, set_as_typed: bool) -> object:
    """Parse YAML, and turn any failure into a `UsageError`."""
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return {}
        _require_within_limits(root, path)
        if set_as_typed:
            _keep_set_as_typed(root)
        return loader.construct_document(root)
    except UsageError:
        raise
    except RecursionError:
        raise too_deep(path) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = " ".join(filter(None, [error.context and f"{error.context},", error.problem]))
        hint = " Put a value that starts with @ in quotes." if "'@'" in cause else ""
        hint += " It may be cut short." if "stream" in cause and "end" in cause else ""
        raise UsageError(f"{path}{line} is not valid YAML: {cause}.{hint}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # as from `!!int x`
        raise UsageError(f"{path} is not valid YAML: {summary(error, 300)}") from None


def _keep_set_as_typed(root: yaml.Node) -> None:
    for key, given in root.value:
        if str(key.value).strip("-").lower() == "set" and isinstance(given, yaml.MappingNode):
            for _, values in given.value:
                for node in values.value if isinstance(values, yaml.SequenceNode) else [values]:
                    if isinstance(node, yaml.ScalarNode) and isinstance(value_of(node.value), str):
                        node.tag = f"{_TAG}str"


def _require_within_limits(root: yaml.Node, path: Path) -> None:
    """Reject a document that is too deep or too large, or that repeats a key.

    This runs before any value is constructed, because a few YAML aliases can expand to billions of values.
    """
    level, count = [root], 0
    for _ in range(DEEPEST + 3):  # the file's own mapping, that of `set`, and a list of values to try
        below: list[yaml.Node] = []
        for node in level:
            if isinstance(node, yaml.MappingNode):
                _require_distinct_keys(node, path)
                below += [part for pair in node.value for part in pair]
            elif isinstance(node, yaml.SequenceNode):
                below += node.value
            if count + len(below) > MAX_YAML_VALUES:
                raise BeyondLimit(f"{path} expands to too many values: the limit is {MAX_YAML_VALUES:,}.")
        if not below:
            return
        level, count = below, count + len(below)
    raise too_deep(path)


def _require_distinct_keys(mapping: yaml.MappingNode, path: Path) -> None:
    """Reject a repeated key. PyYAML would silently keep the last one."""
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise UsageError(f"{path} gives {key.value} twice: see line {key.start_mark.line + 1}.")
            seen.add(key.value)
