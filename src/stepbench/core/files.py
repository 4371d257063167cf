"""Reading text as people save it, and writing files so that a crash cannot damage them."""

import codecs
import errno
import hashlib
import math
import os
import shutil
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from stepbench.core.errors import StepbenchError, UsageError
from stepbench.core.limits import BeyondLimit
from stepbench.core.numbers import size


def read_text(path: Path, most_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            if stated := os.fstat(file.fileno()).st_size:
                raw = file.read() if stated <= most_bytes else b""
            else:  # a pipe has no size
                raw = file.read(most_bytes + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if max(stated, len(raw)) > most_bytes:
        raise BeyondLimit(f"{path} is too large: the limit for such a file is {size(most_bytes)}.")
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        if error.reason in ("truncated data", "unexpected end of data"):
            raise UsageError(f"{path} is cut short, in the middle of a character.") from None
        raise UsageError(
            f"{path} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise UsageError(f"{path} is binary, or mixes encodings. Save it as UTF-8.")
    return text


def read_json(path: Path, most_bytes: int) -> Any:
    """NaN and Infinity are taken, as Python writes them."""
    text = read_text(path, most_bytes)
    try:
        return from_json(text)
    except ValueError as error:
        if not text.strip():
            raise UsageError(f"{path} is empty.") from None
        if "recursion" in str(error):
            raise BeyondLimit(f"{path} is nested too deeply.") from None
        fault = "is cut short" if str(error).startswith("EOF") else "is not JSON"
        raise UsageError(f"{path} {fault}: {error}.") from None


def write_atomically(path: Path, content: str | bytes, most_bytes: float = math.inf) -> None:
    raw = content.encode() if isinstance(content, str) else content
    if len(raw) > most_bytes:
        raise OSError(errno.EFBIG, f"it would be over the limit of {size(int(most_bytes))}")
    path = path.resolve()  # replace a link's target, not the link
    draft = path.with_name(f".{path.name[:50]}.{os.getpid()}.tmp")  # a name has at most 255 bytes
    try:
        with draft.open("wb") as file:
            file.write(raw)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        error.filename = str(path)  # not the draft's
        raise
    finally:
        draft.unlink(missing_ok=True)


def write_output(what: str, path: Path, content: str | bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise StepbenchError(f"cannot write {what} {path}: {error.strerror}.") from None


def short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
