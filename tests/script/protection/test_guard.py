"""What cannot be redirected is refused, with Landlock and without."""

import pytest
from protecting import fill, run_protected

from stepbench.base.errors import UnsupportedError, UsageError

NATIVE = """
import ctypes, os, subprocess, sys, tempfile

libc = ctypes.CDLL(None)
os.symlink(os.path.abspath("out/weights"), link := tempfile.mktemp())
succeeded = {
    "fopen": libc.fopen(b"out/weights", b"w") != 0,
    "open": libc.open(b"out/new", os.O_CREAT | os.O_WRONLY, 0o644) >= 0,
    "link": libc.open(link.encode(), os.O_WRONLY | os.O_TRUNC) >= 0,
    "rename": libc.rename(b"out/log", tempfile.mktemp().encode()) == 0,
    "mkdir": libc.mkdir(b"out/folder", 0o755) == 0,
}
commands = ["echo x > out/weights", "sed -i s/./x/ out/weights", "rm --recursive out/old", "find out -delete"]
for command in commands:
    done = subprocess.run(command, shell=True, env={"PATH": os.environ["PATH"]}, capture_output=True)
    succeeded[command.split()[0]] = done.returncode == 0
subprocess.run("echo x > /dev/null; echo x > $TMPDIR/a; sed -i s/x/y/ $TMPDIR/a", shell=True, check=True)
print(*[name for name, has in succeeded.items() if has])
"""
FILES = {"train.py": NATIVE, "out/weights": "w", "out/log": "l", "out/old/weights": "o"}


def test_native_code_and_programs_cannot_write(project, guard):
    fill(project, FILES)
    assert run_protected(project) == "\n"


def test_an_empty_or_null_path_fails_as_it_does_without_the_guard(project, guard):
    script = """
    import ctypes, errno, os
    libc = ctypes.CDLL(None, use_errno=True)
    for path in (b"", None):
        for call, *rest in ((libc.unlink,), (libc.mkdir, 0o755), (libc.open, os.O_CREAT, 0o644)):
            print(call(path, *rest), errno.errorcode[ctypes.get_errno()])
    """
    fill(project, {"train.py": script})
    assert run_protected(project) == "-1 ENOENT\n" * 3 + "-1 EFAULT\n" * 3


def test_a_project_inside_a_cache_folder_is_protected(project, guard, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(project.parent))
    fill(project, FILES)
    assert run_protected(project) == "\n"


def test_a_folder_that_the_user_opens_is_really_written(project, guard, monkeypatch):
    fill(project, FILES)
    monkeypatch.setenv("STEPBENCH_WRITABLE", str(project / "out"))
    assert run_protected(project, changes=True).split()[:8] == [
        *("fopen", "open", "link", "rename", "mkdir", "echo", "sed", "rm")
    ]


def test_a_compilers_cache_stays_where_it_can_write(project):
    script = """
    import os
    os.environ["TRITON_CACHE_DIR"] = "kernels"
    print(os.system("echo x > $TRITON_CACHE_DIR/kernel"))
    """
    fill(project, {"train.py": script})
    assert run_protected(project) == "0\n"


def test_with_neither_landlock_nor_a_compiler_the_script_does_not_start(project, monkeypatch):
    fill(project, {"train.py": "open('weights', 'w').write('new'); print('ran')", "weights": "old"})
    monkeypatch.setattr("stepbench.base.landlock.is_available", lambda: False)
    monkeypatch.setenv("PATH", str(project))
    with pytest.raises(UnsupportedError, match=r"there is no C compiler\. With STEPBENCH_GUARD=off"):
        run_protected(project)
    monkeypatch.setenv("STEPBENCH_GUARD", "off")
    assert run_protected(project) == "ran\n"


def test_the_script_does_not_start_if_the_guard_was_not_loaded(project, monkeypatch):
    fill(project, {"train.py": "print('ran')"})
    monkeypatch.setenv("STEPBENCH_GUARD", "preload")
    monkeypatch.setattr("stepbench.study.script.protection._compiled_guard", lambda *_: project / "gone.so")
    with pytest.raises(AssertionError, match="the write guard was not loaded"):
        run_protected(project)


@pytest.mark.parametrize(
    ("name", "message"), [("STEPBENCH_GUARD", "must be auto"), ("STEPBENCH_WRITABLE", "is not a folder")]
)
def test_a_bad_setting_is_named(project, monkeypatch, name, message):
    monkeypatch.setenv(name, "nonsense")
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        run_protected(project)
