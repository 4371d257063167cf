"""`profile`: where a step's time goes, and why."""

from stepbench.axes import AXES
from stepbench.study.command import ONE_PROCESS_SETTINGS, Command

COMMAND = Command(
    name="profile",
    help="Show why a step is slow: time by kernel and by module, a Chrome trace, and a diagnosis.",
    study="stepbench.commands.profile.study:ProfileStudy",
    task="stepbench.commands.profile.task:profile_row",
    view="stepbench.commands.profile.view:profile_document",
    validate="stepbench.commands.profile.study:require_one_variant",
    axes=list(AXES),
    settings=["trace", "memory_snapshot", *ONE_PROCESS_SETTINGS],
    starts_ranks=True,
    takes_scripts=True,
    traces_scripts=True,
    axes_help="Each takes one value.",
    metavars={"models": "MODEL", "trace": "FILE.json"},
    example="stepbench profile gpt2 --batch 1 --seq 128 --trace step.json",
    flag_help={"trace": "write a Chrome trace, for ui.perfetto.dev", "out": "save the profile"},
)
