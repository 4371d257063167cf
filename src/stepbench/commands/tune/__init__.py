"""`tune`: the fastest config that fits and is correct."""

from stepbench.axes import AXES
from stepbench.commands import run
from stepbench.study.command import ONE_PROCESS_SETTINGS, Command

_GOAL = ("objective", "global_batch", "train_steps", "emit", "gpu", "gpu_memory")

COMMAND = Command(
    name="tune",
    help="Find the fastest config that fits and is correct, and write it as code.",
    study="stepbench.commands.tune.study:TuneStudy",
    task=run.COMMAND.task,
    view="stepbench.commands.tune.view:tuning_document",
    plan_view="stepbench.commands.tune.view:space_document",
    validate="stepbench.commands.tune.study:require_one_workload",
    axes=[name for name in AXES if name not in ("phases", "loss", "parallel", "world_size")],
    settings=[*_GOAL, "time_limit", "resume", "rounds", *ONE_PROCESS_SETTINGS],
    auto_batch=True,
    takes_scripts=True,
    script_axes=("compile", "set", "memory_budget"),
    metavars={"models": "MODEL"},
    axes_help="One value pins an axis, and a comma list gives the values to search.",
    example="stepbench tune tinyllama --seq 2048 --gpu-memory 40GB --time-limit 600",
    flag_help={
        "batch": "micro-batch size, or auto (default: the preset's, else 4)",
        "attention": "as in `run` (default: the model's, and the kernels that this machine has)",
        "compile": "as in `run` (default: every mode that can help on this device, except max-autotune)",
        "optimizer_impl": "as in `run` (default: fused and foreach, where they exist)",
        "checkpointing": "activation checkpointing (default: off and on)",
        "memory_budget": "a bound on the peak of tensor memory, such as 8GB",
        "gpu": "use this GPU's memory size as the cap, such as l4 or a100-40gb",
        "rounds": "rounds of the final comparison with the baseline (default: 3 to 10, until it is clear)",
    },
)
