"""`estimate`: peak GPU memory, without a GPU."""

from stepbench.axes import AXES
from stepbench.study.command import Command

_TARGET = ("gpu", "gpu_memory", "max_batch", "min_gpus", "scan_time")

COMMAND = Command(
    name="estimate",
    help="Predict peak GPU memory and whether it fits, with no GPU and no weights.",
    study="stepbench.commands.estimate.study:EstimateStudy",
    task="stepbench.commands.estimate.task:estimate_row",
    view="stepbench.commands.estimate.view:estimate_document",
    validate="stepbench.commands.estimate.study:require_one_search",
    axes=list(AXES),
    settings=[*_TARGET, "out", "wandb", "timeout", "seed", "trust_remote_code", "dry_run"],
    defaults=lambda settings: {"parallel": ["fsdp"]} if settings.min_gpus else {},
    simulated=True,
    takes_scripts=True,
    example="stepbench estimate llama-2-7b --batch 4 --seq 500 --precision bf16-true --gpu h100",
    flag_help={
        "precision": "fp32, tf32, bf16-mixed, bf16-true, fp16-mixed, fp16-true (default: mixed)",
        "compile": "as in `run`; such rows are estimated in eager mode, and say so",
        "world_size": "ranks for --parallel, each with its own batch (default: 1). Memory is per rank",
    },
)
