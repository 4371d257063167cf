"""The jobs that the study of `profile` sends to its tasks."""

from pathlib import Path

from stepbench.results.row import Row
from stepbench.spec.job import StepJob, VariantJob


class ProfileJob(StepJob):
    """Profile one variant. A command that a diagnosis suggests repeats the user's `given` and `flags`."""

    given: list[str]  # the names of the axes that the user set
    flags: list[str]  # settings, as words of a command line


class ScriptTraceJob(VariantJob):
    """Diagnose the `ScriptTrace` that a script has left at `path`. `row` has its measured steps."""

    task: str = "stepbench.commands.profile.script_task:diagnose_script"
    row: Row
    path: Path
