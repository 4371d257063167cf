"""Running a script under the protection that a measured one gets, and seeing what it has changed."""

import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from stepbench.study.script.process import with_startup
from stepbench.study.script.protection import protected


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def contents(folder):
    """Everything below the folder but Python's bytecode, with each file's permissions and time."""
    found = {}
    for path in folder.rglob("*"):
        if "__pycache__" not in path.parts:
            status, name = path.lstat(), str(path.relative_to(folder))
            held = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()  # noqa: PTH115
            found[name] = (held, status.st_mode, path.is_dir() or status.st_mtime_ns)
    return found


def run_plainly(project, *arguments, environment=None):
    done = subprocess.run(
        [sys.executable, "train.py", *arguments], cwd=project, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-3000:]
    return done.stdout


def run_protected(project, *arguments, is_simulated=False, changes=False):
    """The output of the project's train.py. Unless `changes`, the project must be as it was."""
    before = contents(project)
    with tempfile.TemporaryDirectory() as folder:
        compilers = {"TRITON_CACHE_DIR": f"{folder}/triton", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        with protected(str(project / "train.py"), Path(folder), compilers, is_simulated) as variables:
            output = run_plainly(project, *arguments, environment=with_startup(variables))
    assert changes or contents(project) == before
    return output
