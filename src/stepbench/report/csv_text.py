"""Results as CSV, in which a user's text never becomes a spreadsheet's formula."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from stepbench.report.labels import printable
from stepbench.report.outline import Report
from stepbench.report.records import MAIN_COLUMNS, aligned, records


def csv_text(reports: Sequence[Report]) -> str:
    found = aligned([record | _origin(report) for report in reports for record in records(report.results)])
    text = io.StringIO()
    lines = [list(found[0]) if found else MAIN_COLUMNS, *(record.values() for record in found)]
    csv.writer(text, lineterminator="\n").writerows(map(_inert, line) for line in lines)
    return text.getvalue()


def _origin(report: Report) -> dict[str, Any]:
    results = report.results
    return {
        "command": results.command,
        "device_name": results.environment.get("device_name"),
        "file": report.file,
    }


def _inert(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
