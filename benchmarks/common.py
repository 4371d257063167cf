"""What the benchmark scripts share."""

from stepbench.study.launcher import Launcher
from stepbench.study.progress import Listener
from stepbench.study.request import make_request
from stepbench.study.runner import Study


class Bench(Launcher):
    """`stepbench.run`, with the imports paid once for all calls."""

    def run_grid(self, model, command="run", **options):
        return Study(make_request([model], options, command), Listener()).run(self)
