"""The document for each command's results."""

from stepbench.core.results import Results
from stepbench.report.comparison import comparison_document
from stepbench.report.document import Document
from stepbench.report.estimates import estimate_document
from stepbench.report.graphs import graph_document
from stepbench.report.labels import Labels
from stepbench.report.profiles import profile_document
from stepbench.report.tuning import tuning_document
from stepbench.report.watch import watch_document

_OF_COMMAND = {
    "estimate": estimate_document,
    "graph": graph_document,
    "profile": profile_document,
    "watch": watch_document,
}


def document_of(results: Results) -> Document:
    if not results.rows:
        return Document([], Labels([]), [], [], "These results have no rows.")
    if results.tuning:
        return tuning_document(results)
    return _OF_COMMAND.get(results.command, comparison_document)(results)
