"""One name for the same module in every layer."""

import re


def fold_layers(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
