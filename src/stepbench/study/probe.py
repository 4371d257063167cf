"""Probing the machine and each model, in worker processes, before any row runs."""

from dataclasses import dataclass

from stepbench.axes import optimizer, train
from stepbench.base.errors import StepbenchError, UsageError
from stepbench.spec.job import Facts, MachineJob, ModelFacts, Outcome, task_module
from stepbench.spec.model_spec import ModelSpec
from stepbench.study.launcher import Launcher
from stepbench.study.request import Request
from stepbench.study.subjects import subject_of

_MIN_TIMEOUT_S = 120.0  # a probe may download a config, so a short --timeout does not apply
_TRANSFORMERS = ("transformers.modeling_utils", "transformers.modeling_layers", "stepbench.workloads.hf")
_DIFFUSERS = ("diffusers.models.modeling_utils", "stepbench.workloads.diffusion")
_LIBRARIES = {"transformers": _TRANSFORMERS, "diffusers": _DIFFUSERS, "timm": ("timm",)}


@dataclass(frozen=True)
class ProbedModel:
    """A model with the result of probing it."""

    spec: ModelSpec
    facts: list[ModelFacts]  # one for each --set combination. Empty if the probe failed
    failure: Outcome | None = None


def probe(request: Request, launcher: Launcher, copy_rate: bool = False) -> tuple[Facts, list[ProbedModel]]:
    """Describe the machine and each model. With `copy_rate`, also measure the device's memory bandwidth."""
    settings, timeout = request.settings, max(request.settings.timeout, _MIN_TIMEOUT_S)
    libraries = [name for spec in request.models for name in _LIBRARIES.get(spec.library or "", ())]
    launcher.preload([task_module(request.command.task), *libraries])
    # A script makes its own optimizer, and describing one takes a second of imports.
    builds_a_step = any(spec.kind != "script" for spec in request.models)
    job = MachineJob(
        settings=settings,
        optimizers=[name or optimizer.DEFAULT for name in request.values("optimizer") if builds_a_step],
        optimizer_args=request.values("optimizer_arg"),
        copy_rate=copy_rate and not settings.dry_run,
        torchrun=launcher.torchrun,
        target=request.target,
    )
    outcome = launcher.run(job, timeout)
    if outcome.facts is None:
        raise _error(outcome, "this machine")
    return outcome.facts, [_probe_model(spec, request, launcher, timeout) for spec in request.models]


def preload_for_rows(request: Request, launcher: Launcher, compiles: bool) -> None:
    """Have the fork server import the slow modules that the rows will need."""
    wanted = {
        "torch._inductor.compile_fx": compiles,
        "peft": any(map(train.is_lora, request.values("train"))),
        "stepbench.worker.distributed.supervisor": request.starts_ranks,
        "stepbench.worker.steps.sharded_step": "fsdp" in request.values("parallel"),
    }
    launcher.preload([name for name, needed in wanted.items() if needed])


def _probe_model(spec: ModelSpec, request: Request, launcher: Launcher, timeout: float) -> ProbedModel:
    """Describe one model in its own process, so that a crash does not affect a list's other models."""
    if spec.kind == "invalid":
        return ProbedModel(spec, [], Outcome(status="error", reason=spec.location))
    outcome = subject_of(spec).describe(spec, request, launcher, timeout)
    if outcome.described is None:
        if not spec.listed:
            raise _error(outcome, spec.name)
        return ProbedModel(spec, [], outcome)
    spec = outcome.described.spec
    launcher.preload([*outcome.described.imported, *(["peft"] if spec.adapter else [])])
    return ProbedModel(spec, outcome.described.facts)


def _error(outcome: Outcome, subject: str) -> StepbenchError:
    """Return the exception to raise for a failed probe."""
    if outcome.bad_input:
        return UsageError(outcome.reason)
    return StepbenchError(f"could not inspect {subject}: {outcome.reason}\n{outcome.log or ''}".strip())
