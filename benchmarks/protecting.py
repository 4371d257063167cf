"""What the protection of a measured script's files adds to reading an image folder.

    python benchmarks/protecting.py

The target: under 2% of the time to open and decode a small JPEG, whose file is in the page cache.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from stepbench.study.script.process import with_startup
from stepbench.study.script.protection import protected

FILES, SIDE, ROUNDS, TARGET = 300, 224, 3, 0.02
SCRIPT = """
import glob, json, os, time
from PIL import Image

os.makedirs("runs/train", exist_ok=True)
open("runs/train/log.txt", "w").close()

def read(path):
    with open(path, "rb") as file:
        file.read()

def decode(path):
    with open(path, "rb") as file:
        Image.open(file).convert("RGB")

def microseconds(work, paths):
    start = time.thread_time()
    for path in paths:
        work(path)
    return (time.thread_time() - start) / len(paths) * 1e6

paths = glob.glob("data/train/*.jpg")
print(json.dumps([min(microseconds(work, paths) for _ in range(n)) for work, n in ((read, 50), (decode, 3))]))
"""


def measure(project: Path, is_protected: bool) -> list[float]:
    """The microseconds to read a file, and to read and decode it."""
    with tempfile.TemporaryDirectory() as folder, protected(str(project), Path(folder), {}) as variables:
        environment = with_startup(variables) if is_protected else None
        return json.loads(
            subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=project, env=environment)
        )


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        (images := Path(name, "data", "train")).mkdir(parents=True)
        for index in range(FILES):
            pixels = np.random.default_rng(index).integers(0, 256, (SIDE // 8, SIDE // 8, 3), np.uint8)
            Image.fromarray(pixels).resize((SIDE, SIDE)).save(images / f"{index}.jpg")
        rounds = [
            [measure(Path(name), is_protected) for is_protected in (False, True)] for _ in range(ROUNDS)
        ]
    (read, decode), (protected_read, _) = np.min(rounds, axis=0)
    share = (protected_read - read) / decode
    print(f"open and read: {read:.1f} µs, protected {protected_read:.1f} µs. With decoding: {decode:.0f} µs.")
    print(f"The protection adds {share:.1%} (target: under {TARGET:.0%}).")
    return int(share >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
