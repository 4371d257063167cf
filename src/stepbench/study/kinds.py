"""The study that carries out each command."""

from stepbench.study.base import GridStudy
from stepbench.study.commands import Command
from stepbench.study.estimates import EstimateStudy
from stepbench.study.graphs import GraphStudy
from stepbench.study.profiles import ProfileStudy
from stepbench.study.runner import Study
from stepbench.study.tuning.study import TuneStudy

STUDY_OF: dict[Command, type[GridStudy]] = {
    "run": Study,
    "optim": Study,
    "estimate": EstimateStudy,
    "graph": GraphStudy,
    "profile": ProfileStudy,
    "tune": TuneStudy,
}
