"""Where the code lies that is not the user's."""

import sysconfig
from pathlib import Path

OUR_FOLDER = str(Path(__file__).parents[1]) + "/"
LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
