"""One page that needs no network, and a table for a notebook."""

import re
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from stepbench.core.results import Results, Row
from stepbench.core.version import __version__
from stepbench.report.document import TONES, Sparkline
from stepbench.report.labels import printable
from stepbench.report.outline import NO_COMMAND, Report, report_of
from stepbench.report.page.figures import figures_of


def _shown(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


# No template marks anything as safe, and nothing from the results reaches a script or a style sheet.
_TEMPLATES = Environment(
    loader=PackageLoader("stepbench.report.page"),
    autoescape=True,
    finalize=_shown,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(tones=TONES, version=__version__, no_command=NO_COMMAND)
_TEMPLATES.filters["sentences"] = lambda text: re.split(r"(?<=\.) (?=[A-Z])", text, maxsplit=1)
_TEMPLATES.filters["kind"] = lambda block: type(block).__name__
_TEMPLATES.tests["sparkline"] = lambda text: isinstance(text, Sparkline)
_TEMPLATES.tests["failed"] = lambda item: isinstance(item, Row) and (item.status != "ok" or item.failed_check)


def page(reports: Sequence[Report]) -> str:
    figures = [figures_of(report.results, report.document) for report in reports]
    return _TEMPLATES.get_template("page.html").render(reports=reports, figures=figures)


def notebook_table(results: Results) -> str:
    return _TEMPLATES.get_template("notebook.html").render(report=report_of(results))
