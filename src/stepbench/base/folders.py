"""Telling the user's code from that of stepbench, the standard library and installed packages."""

import site
import sys
import sysconfig
from pathlib import Path

OUR_FOLDER = str(Path(__file__).parents[1]) + "/"
LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
# Not the user's, even if installed from a clone.
_FRAMEWORKS = (
    "torch",
    "transformers",
    "accelerate",
    "peft",
    "trl",
    "lightning",
    "diffusers",
    "datasets",
    "timm",
)


def imported_user_files() -> list[str]:
    """The Python files of the user's that this process has imported, the main script among them."""
    modules = (module for name, module in sys.modules.copy().items() if name.split(".")[0] not in _FRAMEWORKS)
    # Not by getattr, which makes a lazy module import more.
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    python = (file for file in files if isinstance(file, str) and file.endswith(".py"))
    return [file for file in dict.fromkeys(python) if not file.startswith((*LIBRARIES, OUR_FOLDER))]
