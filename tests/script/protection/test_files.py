"""A protected script sees what it would see in a real run, and its folder stays as it was."""

import shutil
import sqlite3

import pytest
from protecting import contents, fill, run_plainly, run_protected

EARLIER = {"out/log.txt": "old\n", "out/step-1/weights": "one", "out/step-2/weights": "two", "data/a": "a"}


def assert_same_as_real(project, script, *arguments):
    fill(project, {"train.py": script})
    twin = shutil.copytree(project, project.with_name("twin"), symlinks=True)
    before = contents(twin)
    expected = run_plainly(twin, *arguments)
    assert contents(twin) != before
    assert run_protected(project, *arguments).splitlines() == expected.splitlines()


RANDOM_OPERATIONS = """
import os, random, shutil, sys
from pathlib import Path

random.seed(sys.argv[1])
NAMES = ["out", "step-1", "step-2", "weights", "log.txt", "new", "latest", "data", "a"]

def tree(folder="."):
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_symlink():
            yield entry.path, os.readlink(entry), entry.is_dir(), entry.is_file()
        elif entry.is_dir():
            yield entry.path, "folder"
            yield from tree(entry.path)
        elif entry.name != "train.py":
            yield entry.path, Path(entry).read_text()

def pick():
    path = random.choice([".", *(found[0] for found in tree())])
    return path if path != "." and random.random() < 0.6 else f"{path}/{random.choice(NAMES)}"

def write(path, mode):
    with open(path, mode) as file:
        file.write(str(number))

OPERATIONS = [
    *(lambda p, q, mode=mode: write(p, mode) for mode in ("w", "a", "x", "r+")),
    lambda p, q: Path(p).read_text(),
    lambda p, q: sorted(os.listdir(p)),
    lambda p, q: (os.path.exists(p), os.path.lexists(p), os.path.isdir(p), os.access(p, os.R_OK)),
    lambda p, q: sorted(map(str, Path(p).glob("*/*"))),
    lambda p, q: os.mkdir(p),
    lambda p, q: os.makedirs(p + "/new", exist_ok=True),
    lambda p, q: os.remove(p),
    lambda p, q: os.rmdir(p),
    lambda p, q: shutil.rmtree(p),
    lambda p, q: os.replace(p, q),
    lambda p, q: os.truncate(p, 1),
    lambda p, q: shutil.copy2(p, q),
    lambda p, q: os.symlink(os.path.basename(p), q),
]
for number in range(150):
    operation, paths = random.randrange(len(OPERATIONS)), (pick(), pick())
    try:
        result = OPERATIONS[operation](*paths)
    except OSError:
        result = "failed"
    print(number, operation, paths, result)
print(*tree(), sep="\\n")
"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_operations_give_what_the_real_file_system_gives(project, seed):
    fill(project, EARLIER)
    (project / "out/latest").symlink_to("step-2")
    assert_same_as_real(project, RANDOM_OPERATIONS, str(seed))


def test_the_standard_library_reads_back_what_it_wrote(project, guard):
    fill(project, EARLIER)
    script = """
    import glob, gzip, logging, logging.handlers, mmap, os, shelve, shutil, tarfile, tempfile, zipfile

    logging.root.addHandler(logging.handlers.RotatingFileHandler("out/log.txt", maxBytes=12, backupCount=2))
    for number in range(3):
        logging.error("step %d", number)
    print([open(name).read() for name in sorted(glob.glob("out/log*"))])
    with gzip.open("out/step-1/weights", "wt") as file:
        file.write("packed")
    print(gzip.open("out/step-1/weights", "rt").read())
    with open("out/step-2/weights", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:1] = b"T"
    for kind in ("zip", "gztar"):
        shutil.unpack_archive(shutil.make_archive("saved", kind, "out/step-2"), kind)
        print(open(f"{kind}/weights").read())
    with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as file, tempfile.TemporaryFile(dir="zip"):
        os.replace(file.name, "data/a")
        file.write("after the move")
    with tempfile.TemporaryDirectory() as folder:
        shutil.move("data", folder)
        os.link("out/log.txt.2", f"{folder}/link")
        open(f"{folder}/link", "w").close()
        print(open(f"{folder}/data/a").read(), os.path.exists("data"))
    os.makedirs("runs/first")
    os.chdir("runs/first")
    open("written.py", "w").write("VALUE = 7")
    print(os.getcwd().split("/")[-2:], sorted(os.listdir("../..")), open("../../out/log.txt").read())
    import sys
    sys.path.insert(0, os.getcwd())
    import written
    print(written.VALUE)
    os.chmod("../../train.py", 0o600)
    """
    assert_same_as_real(project, script)


def test_pandas_reads_back_what_it_wrote(project):
    fill(project, {"steps.csv": "old", "steps.parquet": "old"})
    script = """
    import pandas as pd
    pd.DataFrame({"step": [3]}).to_csv("steps.csv")
    pd.read_csv("steps.csv").to_parquet("steps.parquet")
    print(pd.read_parquet("steps.parquet").step[0])
    """
    fill(project, {"train.py": script})
    assert run_protected(project) == "3\n"


def test_sqlite_works_on_a_copy_with_the_latest_transactions(project):
    database = sqlite3.connect(project / "runs.db", isolation_level=None)
    database.executescript("pragma journal_mode=wal; create table runs(n); insert into runs values (1)")
    script = """
    import sqlite3
    for name, uri in (("runs.db", False), ("file:runs.db?mode=rw", True)):
        with sqlite3.connect(name, uri=uri) as database:
            database.execute("insert into runs values (2)")
        database.close()
    print(sqlite3.connect("file:runs.db?mode=ro", uri=True).execute("select n from runs").fetchall())
    """
    fill(project, {"train.py": script})
    assert run_protected(project) == "[(1,), (2,), (2,)]\n"
    assert database.execute("select n from runs").fetchall() == [(1,)]
    database.close()


def test_the_files_that_sqlite_makes_by_itself_can_be_copied(project):
    script = """
    import os, shutil, sqlite3
    os.mkdir("out")
    database = sqlite3.connect("out/runs.db", isolation_level=None)
    database.executescript("pragma journal_mode=wal; create table runs(n)")
    print(sorted(os.listdir(shutil.copytree("out", "copy"))))
    """
    assert_same_as_real(project, script)


def test_subprocesses_and_shell_commands_share_the_view(project, guard):
    fill(project, EARLIER)
    script = """
    import multiprocessing, os, pathlib, subprocess, sys
    from multiprocessing import shared_memory

    def append(text):
        with open("out/log.txt", "a") as file:
            file.write(text)

    if __name__ == "__main__":
        for method in ("fork", "spawn"):
            process = multiprocessing.get_context(method).Process(target=append, args=[method])
            process.start()
            process.join()
        shared_memory.SharedMemory(create=True, size=8).unlink()
        commands = "mkdir -p out/new/deep; cp -r data out/new; rm -rf out/step-1; mv out/step-2 out/best"
        subprocess.run(f"set -e; {commands}; ln -sfn best out/last; touch out/done", shell=True, check=True)
        write = "open('../log.txt', 'a').write('!')"
        subprocess.run([sys.executable, "-c", write], env={}, cwd="out/new", check=True)
        print(open("out/log.txt").read(), open("out/last/weights").read())
        print(sorted(map(str, pathlib.Path("out").rglob("*"))))
    """
    assert_same_as_real(project, script)


def test_reading_an_unchanged_file_takes_no_look_at_the_changes(project):
    """Each look is a system call, which a loader of small images would feel."""
    fill(project, {f"data/train/{number}.jpg": "pixels" for number in range(20)})
    script = """
    import os
    from stepbench.script.protection import changes, overlay

    os.makedirs("runs/train")
    os.symlink("train", "runs/latest")
    open("runs/latest/log", "w").close()
    looks, lstat, access = [], changes.lstat, overlay.access
    changes.lstat = lambda path: looks.append(path) or lstat(path)
    overlay.access = lambda path, mode: looks.append(path) or access(path, mode)
    for path in (f"../project/data/train/{number}.jpg" for number in range(20)):
        assert os.stat(path).st_size == len(open(path, "rb").read())
    print(len(looks), os.path.exists("runs/train/log"), len(looks) > 0)
    """
    fill(project, {"train.py": script})
    assert run_protected(project) == "0 True True\n"
