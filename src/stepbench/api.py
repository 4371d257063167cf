"""The commands as Python functions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from rich.console import Console

from stepbench.core.results import Results
from stepbench.core.torchrun import Torchrun
from stepbench.report.progress import ConsoleProgress, NoticesOnly
from stepbench.report.terminal import print_plan
from stepbench.report.wandb_log import log_or_warn, require_wandb
from stepbench.study.commands import Command
from stepbench.study.follower import follow
from stepbench.study.kinds import STUDY_OF
from stepbench.study.launcher import Launcher
from stepbench.study.request import make_request

_T = TypeVar("_T")
# One value or several, each as itself or as the text that the flag takes.
Values: TypeAlias = _T | str | Sequence[_T | str | None] | None
Assignments: TypeAlias = Mapping[str, Any] | str | Sequence[str] | None


def run(
    *models: str | Path | Sequence[str | Path],
    batch: Values[int] = None,
    seq: Values[int] = None,
    image_size: Values[int] = None,
    audio_seconds: Values[float] = None,
    padding: Values[float] = None,
    phases: Values[str] = None,
    precision: Values[str] = None,
    attention: Values[str] = None,
    compile: Values[str] = None,
    fullgraph: bool | None = None,
    optimizer: Values[str] = None,
    optimizer_arg: Assignments = None,
    optimizer_impl: Values[str] = None,
    train: Values[str] = None,
    checkpointing: Values[bool] = None,
    memory_budget: Values[int] = None,
    accumulate: Values[int] = None,
    clip: Values[float] = None,
    loss: Values[str] = None,
    parallel: Values[str] = None,
    world_size: Values[int] = None,
    set: Assignments = None,
    device: object = None,
    out: str | Path | None = None,
    wandb: str | None = None,
    resume: bool | None = None,
    trace: str | Path | None = None,
    config: str | Path | None = None,
    rounds: int | None = None,
    warmup: int | None = None,
    steps: int | None = None,
    time_limit: float | None = None,
    timeout: float | None = None,
    seed: int | None = None,
    weights: str | None = None,
    trust_remote_code: bool | None = None,
    dry_run: bool | None = None,
    progress: bool = True,
) -> Results:
    """Measure every variant of a grid in fresh processes, and compare each with its baseline.

    The keywords are the flags of `stepbench run`, and None leaves one at its default. In `set` and
    `optimizer_arg`, a list gives the values to try. `progress=False` keeps stderr quiet but for
    notices. A dry run prints the rows that would run, and returns none.

    Raises UsageError for a bad request. A row that fails is a row with a status, and raises nothing.
    """
    return _study("run", **locals())


def optim(
    *models: str | Path | Sequence[str | Path],
    precision: Values[str] = None,
    optimizer: Values[str] = None,
    optimizer_arg: Assignments = None,
    optimizer_impl: Values[str] = None,
    train: Values[str] = None,
    set: Assignments = None,
    device: object = None,
    out: str | Path | None = None,
    wandb: str | None = None,
    resume: bool | None = None,
    trace: str | Path | None = None,
    config: str | Path | None = None,
    rounds: int | None = None,
    warmup: int | None = None,
    steps: int | None = None,
    time_limit: float | None = None,
    timeout: float | None = None,
    seed: int | None = None,
    trust_remote_code: bool | None = None,
    dry_run: bool | None = None,
    progress: bool = True,
) -> Results:
    """Measure the optimizer's step alone, over each model's parameter shapes.

    The keywords are the flags of `stepbench optim`, and behave as those of `run`.
    """
    return _study("optim", **locals())


def estimate(
    *models: str | Path | Sequence[str | Path],
    batch: Values[int] = None,
    seq: Values[int] = None,
    image_size: Values[int] = None,
    audio_seconds: Values[float] = None,
    padding: Values[float] = None,
    phases: Values[str] = None,
    precision: Values[str] = None,
    attention: Values[str] = None,
    compile: Values[str] = None,
    fullgraph: bool | None = None,
    optimizer: Values[str] = None,
    optimizer_arg: Assignments = None,
    optimizer_impl: Values[str] = None,
    train: Values[str] = None,
    checkpointing: Values[bool] = None,
    memory_budget: Values[int] = None,
    accumulate: Values[int] = None,
    clip: Values[float] = None,
    loss: Values[str] = None,
    parallel: Values[str] = None,
    world_size: Values[int] = None,
    set: Assignments = None,
    gpu: str | None = None,
    gpu_memory: int | str | None = None,
    max_batch: bool | None = None,
    min_gpus: bool | None = None,
    out: str | Path | None = None,
    wandb: str | None = None,
    config: str | Path | None = None,
    timeout: float | None = None,
    seed: int | None = None,
    trust_remote_code: bool | None = None,
    dry_run: bool | None = None,
    progress: bool = True,
) -> Results:
    """Predict each variant's peak memory on a GPU, and whether it fits, with no GPU and no weights.

    The keywords are the flags of `stepbench estimate`, and behave as those of `run`. `gpu_memory` is in
    bytes, or text such as "40GB".
    """
    return _study("estimate", **locals())


def profile(
    *models: str | Path,
    batch: int | str | None = None,
    seq: int | str | None = None,
    image_size: int | str | None = None,
    audio_seconds: float | str | None = None,
    padding: float | str | None = None,
    phases: str | None = None,
    precision: str | None = None,
    attention: str | None = None,
    compile: str | None = None,
    fullgraph: bool | None = None,
    optimizer: str | None = None,
    optimizer_arg: Assignments = None,
    optimizer_impl: str | None = None,
    train: str | None = None,
    checkpointing: bool | str | None = None,
    memory_budget: int | str | None = None,
    accumulate: int | str | None = None,
    clip: float | str | None = None,
    loss: str | None = None,
    parallel: str | None = None,
    world_size: int | str | None = None,
    set: Assignments = None,
    trace: str | Path | None = None,
    memory_snapshot: str | Path | None = None,
    device: object = None,
    out: str | Path | None = None,
    wandb: str | None = None,
    config: str | Path | None = None,
    warmup: int | None = None,
    steps: int | None = None,
    timeout: float | None = None,
    seed: int | None = None,
    weights: str | None = None,
    trust_remote_code: bool | None = None,
    dry_run: bool | None = None,
    progress: bool = True,
) -> Results:
    """Find where one variant of one model spends its step, and why. See the row's `profile`.

    The keywords are the flags of `stepbench profile`, and behave as those of `run`.
    """
    return _study("profile", **locals())


def tune(
    *models: str | Path,
    batch: Values[int] = None,
    seq: int | str | None = None,
    image_size: int | str | None = None,
    audio_seconds: float | str | None = None,
    padding: float | str | None = None,
    precision: Values[str] = None,
    attention: Values[str] = None,
    compile: Values[str] = None,
    fullgraph: bool | None = None,
    optimizer: Values[str] = None,
    optimizer_arg: Assignments = None,
    optimizer_impl: Values[str] = None,
    train: Values[str] = None,
    checkpointing: Values[bool] = None,
    memory_budget: int | str | None = None,
    accumulate: Values[int] = None,
    clip: Values[float] = None,
    set: Assignments = None,
    objective: str | None = None,
    global_batch: int | None = None,
    train_steps: int | None = None,
    gpu: str | None = None,
    gpu_memory: int | str | None = None,
    emit: str | Path | None = None,
    device: object = None,
    out: str | Path | None = None,
    wandb: str | None = None,
    resume: bool | None = None,
    config: str | Path | None = None,
    rounds: int | None = None,
    warmup: int | None = None,
    steps: int | None = None,
    time_limit: float | None = None,
    timeout: float | None = None,
    seed: int | None = None,
    weights: str | None = None,
    trust_remote_code: bool | None = None,
    dry_run: bool | None = None,
    progress: bool = True,
) -> Results:
    """Search for the best set-up of one model, and prove it. See the results' `best` and `tuning`.

    The keywords are the flags of `stepbench tune`. One value pins an axis, and a list gives the values to
    search. `best` is None if nothing both runs and fits.
    """
    return _study("tune", **locals())


def _study(command: Command, models: Sequence[Any], progress: bool, **options: Any) -> Results:
    named = [model for entry in models for model in (entry if isinstance(entry, list | tuple) else [entry])]
    request = make_request(named, options, command)
    torchrun = Torchrun.here() if request.starts_ranks else None
    if torchrun and torchrun.rank:
        follow(torchrun)
        return Results(command=command, rows=[])
    if request.settings.wandb:
        require_wandb()
    with ConsoleProgress() if progress else NoticesOnly() as listener, Launcher(torchrun) as launcher:
        study = STUDY_OF[command](request, listener)
        results = study.run(launcher)
    if request.settings.dry_run:
        print_plan(study.planned_rows, Console(highlight=False), results.tuning)
    elif request.settings.wandb and results.rows:
        # Ctrl-C during a slow upload must not cost the caller the results.
        try:
            log_or_warn(results, request.settings.wandb)
        except KeyboardInterrupt:
            listener.notice("Logging to W&B was interrupted.")
    return results
