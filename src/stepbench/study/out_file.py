"""Where --out and --trace write: checked before any work. Results are never overwritten with no copy kept."""

import itertools
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from stepbench.core.errors import SaveError, StepbenchError, UsageError
from stepbench.core.files import write_atomically
from stepbench.core.redaction import without_secrets
from stepbench.core.results import Results
from stepbench.core.store import load
from stepbench.study.grid import Planned

# Rows that were measured under different values of these cannot stand side by side.
_SAME_SETTINGS = ("seed", "weights", "gpu", "gpu_memory", "memory_budget", "train_steps")
_SAME_ENVIRONMENT = ("device_name", "torch", "transformers", "threads")


def prepare_trace_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"--trace {folder}: cannot use it as a folder: {error.strerror}.") from None


class OutFile:
    def __init__(self, path: Path, resume: bool, notify: Callable[[str], None], flag: str = "--out") -> None:
        self._path, self._notify = path, notify
        try:
            exists = path.exists()
            if exists and not path.is_file():
                raise UsageError(f"{flag} {path} is not a regular file. Name a file.")
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not path.resolve().parent.exists():
                raise UsageError(f"{flag} {path}: the folder {path.parent} does not exist.") from None
            raise UsageError(f"{flag} {path}: cannot write there: {error.strerror}.") from None
        occupied = exists and path.stat().st_size > 0
        self._earlier = load(path) if resume and occupied else None
        self._must_set_aside = occupied and not resume
        self._kept = " It is unchanged." * occupied
        if resume and not occupied:
            notify(f"{path} holds no results yet, so there is nothing to resume.")

    def resumable(self, results: Results, planned: Sequence[Planned]) -> Results | None:
        """What --resume can keep of the file."""
        if self._earlier is None:
            return None
        by_id = {entry.id: entry for entry in planned}
        self._require_same_run(self._earlier, results, by_id)
        then, now = (without_secrets(one.environment).get("models") or {} for one in (self._earlier, results))
        edited = [name for name in then if then[name] != now.get(name, then[name])]
        for name in edited:
            self._notify(f"{name} has changed since {self._path} was written, so its rows run again.")
            self._must_set_aside = True
        rows = [row for row in self._earlier.rows if row.model not in edited]
        for row in (*rows, *(self._earlier.tuning.final if self._earlier.tuning else ())):
            if entry := by_id.get(row.id):  # the file has no secrets, nor the axes of later releases
                row.model = entry.model.name
                row.variant = entry.variant | row.variant | {"set": entry.variant["set"]}
        return self._earlier.model_copy(update={"rows": rows})

    def _require_same_run(self, earlier: Results, results: Results, row_ids: Collection[str]) -> None:
        refusal = f"cannot resume {self._path}:"
        if earlier.command != results.command:
            raise UsageError(f"{refusal} it holds the results of `stepbench {earlier.command}`.")
        for part, keys in (("settings", _SAME_SETTINGS), ("environment", _SAME_ENVIRONMENT)):
            for key in keys:
                then, now = getattr(earlier, part).get(key), getattr(results, part).get(key)
                if then != now:
                    then, now = ("not set" if one is None else one for one in (then, now))
                    raise UsageError(
                        f"{refusal} its {key} is {then}, and this run's is {now}. Use another --out."
                    )
        # The failed row of a list's bad line holds no figure, and the line may have been mended since.
        if strays := [row for row in earlier.rows if row.id not in row_ids and row.variant.get("phases")]:
            raise UsageError(
                f"{refusal} {len(strays)} of its rows, such as {strays[0].id}, are not in this grid. "
                "Give the same models and axes as before, or more."
            )

    def save(self, results: Results) -> None:
        try:
            self._write(results.save)
        except OSError as error:
            raise SaveError(f"cannot save {self._path}: {error.strerror}.{self._kept}", results) from None
        self._kept = " It holds what was saved before."

    def take(self, draft: Path) -> str:
        """Returns the file's path."""
        return self.put(draft.read_bytes())

    def put(self, content: str | bytes) -> str:
        try:
            self._write(lambda path: write_atomically(path, content))
        except OSError as error:
            raise StepbenchError(f"cannot save {self._path}: {error.strerror}.") from None
        return str(self._path)

    def _write(self, write: Callable[[Path], None]) -> None:
        if not self._must_set_aside:
            write(self._path)
            return
        # Only once the new content is on the disk, which may be full.
        real = self._path.resolve()
        with tempfile.TemporaryDirectory(prefix=".stepbench-", dir=real.parent) as folder:
            write(draft := Path(folder, real.name))
            self._set_aside(self._path)
            draft.replace(real)
        self._must_set_aside = False

    def save_beside(self, suffix: str, text: str) -> str | None:
        """Returns the file's name. Its failure must not cost the row's figures."""
        path = self._path.with_name(f"{self._path.stem}.{suffix}")
        try:
            if path.is_file() and path.read_bytes() != text.encode():
                self._set_aside(path)
            write_atomically(path, text)
        except OSError as error:
            self._notify(f"cannot save {path}: {error.strerror}.")
            return None
        return path.name

    def _set_aside(self, path: Path) -> None:
        real = path.resolve()
        names = (real.with_name(f"{real.name}.{number}.bak") for number in itertools.count(1))
        backup = next(name for name in names if not name.exists())
        if real.exists():
            real.rename(backup)
            self._notify(f"{path} already existed: it is now {backup.name}.")
