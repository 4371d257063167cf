"""Reading text as people save it, and writing files so that a crash cannot damage them."""

import codecs
import hashlib
import os
import shutil
from pathlib import Path

from stepbench.core.errors import StepbenchError, UsageError


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{path} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise UsageError(f"{path} is binary, or mixes encodings. Save it as UTF-8.")
    return text


def write_atomically(path: Path, content: str | bytes) -> None:
    path = path.resolve()  # replace a link's target, not the link
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_output(what: str, path: Path, content: str | bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise StepbenchError(f"cannot write {what} {path}: {error.strerror}.") from None


def short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
