"""Opening results files."""

import json
from pathlib import Path

from pydantic import ValidationError

from stepbench.core.errors import UsageError
from stepbench.core.files import read_text
from stepbench.core.results import FORMAT, Results


def load(path: str | Path) -> Results:
    """Open a results file."""
    try:
        data = json.loads(read_text(Path(path)))
    except (ValueError, RecursionError) as error:
        if isinstance(error, UsageError):
            raise
        raise UsageError(f"{path} is cut short or is not JSON: {error}") from None
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        raise UsageError(f"{path} is not a stepbench results file: it has no format number.")
    if data["format"] > FORMAT:
        raise UsageError(
            f"{path} has results format {data['format']}, which is newer than this release's {FORMAT}. "
            "Upgrade stepbench."
        )
    try:
        return Results.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise UsageError(f"{path} is not a valid results file: {place}: {first['msg']}") from None


def schema() -> str:
    return json.dumps(Results.model_json_schema(), indent=1)
