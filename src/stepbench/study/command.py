"""`Command`: the record in which a package of `commands/` declares its command."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepbench.spec.settings import Settings

# Groups of settings that several commands take, in the order in which --help lists them.
COMMON_SETTINGS = ("timeout", "seed", "weights", "trust_remote_code", "dry_run")
ONE_PROCESS_SETTINGS = ("device", "out", "wandb", "warmup", "steps", *COMMON_SETTINGS)


@dataclass(frozen=True, kw_only=True, eq=False)
class Command:
    """Everything that the shared code needs to know about one command.

    A command either runs a grid of variants, and sets `study`, or parses its own arguments, and sets `cli`.
    Code is named as `module:name` and imported when it is used. That keeps `--help` quick, and keeps the
    task's import of torch out of the parent process.
    """

    name: str
    help: str
    cli: str = ""
    """A module with `execute(arguments) -> exit status`, and `add_arguments(parser) -> flags` if it takes
    any. To pass a script's arguments on unparsed, it has `split_arguments(words) -> (ours, passed_on)`."""
    study: str = ""
    """The `GridStudy` subclass that runs the command in the parent process."""
    task: str = ""
    """The function that runs the command's jobs in a worker process. See `spec.job.Job`."""
    view: str = ""
    """A function from `Results` to their `Document`. Without one, the rows are shown as a comparison."""

    # The remaining fields apply only to a command with a grid.
    plan_view: str = ""
    """Like `view`, for a dry run that has rows to run. Without one, the planned rows are listed."""
    validate: str = ""
    """A function that takes the `Request`, and raises `UsageError` if the command cannot run it."""
    axes: Sequence[str] = ()
    settings: Sequence[str] = ()
    defaults: Callable[[Settings], Mapping[str, list[Any]]] = lambda settings: {}
    """Returns the values to use for axes that the user did not give, in place of each axis's own default."""
    starts_ranks: bool = False  # --parallel starts real processes, and the task takes a `DistContext` too
    simulated: bool = False  # the rows are estimates for the GPU that --gpu or --gpu-memory describes
    runs_model: bool = True  # False if only the shapes of the model's parameters are used
    takes_scripts: bool = False  # a MODEL may be the user's training script
    script_axes: Sequence[str] = ("compile", "set")  # the axes that a script does not decide for itself
    traces_scripts: bool = False  # whether its --trace works for a script
    auto_batch: bool = False  # --batch accepts "auto"

    # The text of --help.
    example: str = ""
    axes_help: str = "Each takes a comma-separated list. The grid has every combination."
    flag_help: Mapping[str, str] = field(default_factory=dict)  # overrides a flag's default help
    metavars: Mapping[str, str] = field(default_factory=dict)  # likewise, and "models" for the usage line
