"""The options in a --config file."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

import yaml

from stepbench.core import parse
from stepbench.core.errors import UsageError, summary, unknown
from stepbench.core.files import read_text
from stepbench.core.limits import DEEPEST, MOST_YAML_VALUES, TYPED_FILE_BYTES, BeyondLimit, too_deep

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """With numbers as people mean them. To PyYAML, 1e-4 is text, 010 is 8, and 1:30 is 90."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":bool", ":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?(0|[1-9][0-9_]*)$"), "+-0123456789")
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(f"{parse.FRACTION}$"), "+-.0123456789")


def read_config(path: Path, known: Collection[str]) -> dict[str, Any]:
    if not (text := read_text(path, TYPED_FILE_BYTES)).strip():
        raise UsageError(f"{path} is empty.")
    content = _parse(text, path)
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


def _parse(text: str, path: Path) -> object:
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return {}
        _require_plain(root, path)
        return loader.construct_document(root)
    except UsageError:
        raise
    except RecursionError:
        raise too_deep(path) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = " ".join(filter(None, [error.context and f"{error.context},", error.problem]))
        hint = " Put a value that starts with @ in quotes." * ("'@'" in cause)
        hint += " It may be cut short." * ("stream" in cause and "end" in cause)
        raise UsageError(f"{path}{line} is not valid YAML: {cause}.{hint}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # as from `!!int x`
        raise UsageError(f"{path} is not valid YAML: {summary(error, 300)}") from None


def _require_plain(root: yaml.Node, path: Path) -> None:
    """Before any value is made, since a few aliases can stand for billions."""
    level, count = [root], 0
    for _ in range(DEEPEST + 3):  # the file's own mapping, that of `set`, and a list of values to try
        below: list[yaml.Node] = []
        for node in level:
            if isinstance(node, yaml.MappingNode):
                _require_distinct_keys(node, path)
                below += [part for pair in node.value for part in pair]
            elif isinstance(node, yaml.SequenceNode):
                below += node.value
            if count + len(below) > MOST_YAML_VALUES:
                raise BeyondLimit(f"{path} stands for too many values: the limit is {MOST_YAML_VALUES:,}.")
        if not below:
            return
        level, count = below, count + len(below)
    raise too_deep(path)


def _require_distinct_keys(mapping: yaml.MappingNode, path: Path) -> None:
    """PyYAML would keep the last, and say nothing."""
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise UsageError(f"{path} gives {key.value} twice: see line {key.start_mark.line + 1}.")
            seen.add(key.value)
