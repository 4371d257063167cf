"""Looking at the machine and at each model before any row runs."""

import dataclasses
from dataclasses import dataclass

from stepbench.axes import optimizer, train
from stepbench.core.errors import StepbenchError, UsageError
from stepbench.core.job import Facts, MachineJob, ModelFacts, ModelJob, Outcome
from stepbench.core.model_spec import ModelSpec
from stepbench.study.launcher import Launcher
from stepbench.study.request import Request

_LEAST_TIMEOUT_S = 120.0  # it may download a config, which a short --timeout is not meant for
_TRANSFORMERS = ("transformers.modeling_utils", "transformers.modeling_layers", "stepbench.workloads.hf")
_LIBRARIES = {"transformers": _TRANSFORMERS, "timm": ("timm",)}


@dataclass(frozen=True)
class Surveyed:
    spec: ModelSpec
    facts: list[ModelFacts]  # one for each --set. None at all for a listed model that failed
    failure: Outcome | None = None


def survey(request: Request, launcher: Launcher) -> tuple[Facts, list[Surveyed]]:
    settings, timeout = request.settings, max(request.settings.timeout, _LEAST_TIMEOUT_S)
    launcher.preload([name for spec in request.models for name in _LIBRARIES.get(spec.library or "", ())])
    job = MachineJob(
        settings=settings,
        optimizers=[name or optimizer.DEFAULT for name in request.values("optimizer")],
        optimizer_args=request.values("optimizer_arg"),
        copy_rate=request.command == "optim" and not settings.dry_run,
        torchrun=launcher.torchrun,
        target=request.target,
    )
    outcome = launcher.run(job, timeout)
    if outcome.facts is None:
        raise _error(outcome, "this machine")
    return outcome.facts, [_survey_model(spec, request, launcher, timeout) for spec in request.models]


def preload_for_rows(request: Request, launcher: Launcher, compiles: bool) -> None:
    lora = any(map(train.is_lora, request.values("train")))
    wanted = {
        "torch._inductor.compile_fx": compiles,
        "peft": lora,
        "stepbench.worker.supervisor": request.starts_ranks,
        "stepbench.worker.sharded_step": "fsdp" in request.values("parallel"),
    }
    launcher.preload([name for name, needed in wanted.items() if needed])


def _survey_model(spec: ModelSpec, request: Request, launcher: Launcher, timeout: float) -> Surveyed:
    """In a process of its own, so that one model of a list cannot take the others down."""
    if spec.kind == "invalid":
        return Surveyed(spec, [], Outcome(status="error", reason=spec.location))
    job = ModelJob(
        settings=request.settings,
        model=spec,
        sets=request.values("set"),
        fed=request.command != "optim",
        target=request.target,
    )
    outcome = launcher.run(job, timeout)
    if outcome.described is None:
        if not spec.listed:
            raise _error(outcome, spec.name)
        return Surveyed(spec, [], outcome)
    launcher.preload(outcome.described.imported)
    return Surveyed(dataclasses.replace(spec, kind=outcome.described.kind), outcome.described.facts)


def _error(outcome: Outcome, subject: str) -> StepbenchError:
    if outcome.bad_input:
        return UsageError(outcome.reason)
    return StepbenchError(f"could not look at {subject}: {outcome.reason}\n{outcome.log or ''}".strip())
