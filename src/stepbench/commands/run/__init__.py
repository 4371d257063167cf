"""`run`: time and memory for every variant of a grid."""

from stepbench.axes import AXES
from stepbench.study.command import COMMON_SETTINGS, Command

_SETTINGS = ("device", "out", "wandb", "resume", "trace", "rounds", "warmup", "steps", "time_limit")

COMMAND = Command(
    name="run",
    help="Measure time and memory for every variant of a grid, and compare each with a baseline.",
    study="stepbench.commands.run.study:RunStudy",
    task="stepbench.commands.run.task:run_row",
    view="stepbench.report.comparison:comparison_document",
    axes=list(AXES),
    settings=[*_SETTINGS, *COMMON_SETTINGS],
    starts_ranks=True,
    takes_scripts=True,
    example="stepbench run gpt2 --batch 8 --seq 512,1024 --attention eager,sdpa --out r.json",
)
