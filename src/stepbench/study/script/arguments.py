"""The command line of a command that runs a script: `stepbench COMMAND [options] SCRIPT.py [ARG...]`."""

import argparse
import os
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from stepbench.base.errors import UsageError

_TORCHRUN_MODULES = ("torch.distributed.run", "torch.distributed.launch")


def describe(parser: argparse.ArgumentParser, command: str) -> None:
    parser.usage = f"stepbench {command} [options] SCRIPT.py [ARG...]"
    parser.epilog = "Arguments after SCRIPT.py go to the script, which keeps its output and exit status. "
    parser.epilog += f"On several GPUs: torchrun --nproc-per-node N -m stepbench {command} SCRIPT.py [ARG...]"


def split(flags: Collection[str], arguments: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Split the arguments into stepbench's, and the script with its own, which argparse must not see.

    Each of the `flags` takes a value.
    """
    place = 0
    while place < len(arguments) and arguments[place].startswith("-"):
        if arguments[place] == "--":
            return arguments[:place], arguments[place + 1 :]
        if _after_torchrun(arguments[place:]) is not None:
            break
        place += 2 if arguments[place] in flags else 1
    return arguments[:place], arguments[place:]


def require_script(command: str, ours: Sequence[str], passed_on: Sequence[str]) -> str:
    """Return the script, or raise UsageError unless it is a readable file or a folder with a __main__.py.

    `ours` are stepbench's own arguments, for the corrected command if the user has put torchrun after it.
    """
    if not passed_on:
        raise UsageError(f"name a training script, as in `stepbench {command} train.py --its-own-flag`.")
    if (words := _after_torchrun(passed_on)) is not None:
        at = next((place for place, word in enumerate(words) if word.endswith(".py")), None)
        before, after = (["OPTIONS"], ["SCRIPT.py"]) if at is None else (words[:at], words[at:])
        corrected = shlex.join(["torchrun", *before, "-m", "stepbench", command, *ours, *after])
        raise UsageError(f"torchrun goes first, so that each rank is {command}ed: {corrected}")
    path = Path(script := passed_on[0])
    try:
        if not (path.is_dir() and (path / "__main__.py").is_file()):
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
            if path.is_dir():
                raise UsageError(f"{script} is a folder. Name the training script in it.")
    except OSError as error:
        hint = " Name the script itself, without python." if path.name.startswith("python") else ""
        raise UsageError(f"cannot read the script {script}: {error.strerror}.{hint}") from None
    return script


def _after_torchrun(command: Sequence[str]) -> Sequence[str] | None:
    """Return torchrun's arguments if `command` starts torchrun, and otherwise None."""
    program = Path(command[0]).name
    if program == "torchrun":
        return command[1:]
    words = command[1:] if program.startswith("python") else command
    return words[2:] if len(words) > 1 and words[0] == "-m" and words[1] in _TORCHRUN_MODULES else None
