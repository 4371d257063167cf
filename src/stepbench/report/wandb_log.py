"""--wandb: results as a run in Weights & Biases.

The client gets a process of its own. It then cannot hang the command, or touch a run of the caller's.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from stepbench.core.children import same_imports
from stepbench.core.errors import StepbenchError, UsageError
from stepbench.core.extras import import_extra
from stepbench.core.redaction import without_secrets
from stepbench.core.results import Results
from stepbench.report.labels import printable
from stepbench.report.records import records

_PATIENCE_S = 120
_CHARTED = (
    *("step_ms", "step_low_ms", "step_high_ms", "forward_ms", "backward_ms", "optimizer_ms", "data_ms"),
    *("peak_bytes", "process_bytes", "speedup", "speedup_low", "speedup_high", "memory_saved_fraction"),
    *("samples_per_s", "tokens_per_s", "mfu_fraction", "max_batch", "min_gpus"),
)
# With these, the client would write into the run of the script or sweep that they were set for.
_OF_ANOTHER_RUN = ("WANDB_RUN_ID", "WANDB_RESUME", "WANDB_SWEEP_ID", "WANDB_SERVICE")


def require_wandb() -> None:
    """For before any work."""
    if not hasattr(import_extra("wandb", "--wandb"), "init"):  # the client's own ./wandb imports too
        raise UsageError("--wandb needs wandb: pip install wandb")


def log_or_warn(results: Results, project: str) -> bool:
    """Says where the run is, or why there is none. Returns whether there is one."""
    sys.stdout.flush()  # the tables must not wait for the upload
    try:
        _tell(f"Logged to W&B: {_log(results, project)}")
    except (StepbenchError, OSError) as error:
        _tell(
            f"Logging to W&B failed: {str(error).rstrip('.')}. The results are not affected. "
            f"`stepbench report FILE.json --wandb {project}` logs a saved file."
        )
        return False
    return True


def _tell(text: str) -> None:
    print(f"stepbench: {printable(without_secrets(text))}", file=sys.stderr)


def _log(results: Results, project: str) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in _OF_ANOTHER_RUN}
    environment |= same_imports()
    # Files and no pipes, which the client's own background process would hold open.
    with tempfile.TemporaryDirectory(prefix="stepbench-") as folder:
        order, answer = Path(folder, "order.json"), Path(folder, "answer.json")
        order.write_text(json.dumps(_order(without_secrets(results), project)))
        try:
            status = subprocess.run(
                [sys.executable, "-P", "-m", "stepbench.report.wandb_client", order, answer],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
                timeout=_PATIENCE_S,
            ).returncode
            said = {"error": f"its client ended with status {status}"}
        except subprocess.TimeoutExpired:
            said = {"error": f"its client had not finished after {_PATIENCE_S:g} s"}
        if answer.exists():
            said = json.loads(answer.read_text())
    if "error" in said:
        raise StepbenchError(said["error"])
    return said["place"]


def _order(results: Results, project: str) -> dict[str, Any]:
    table = records(results)
    about = results.model_dump(mode="json", include={"command", "command_line", "environment", "settings"})
    return {
        "project": project,
        "config": about,
        "columns": list(table[0]) if table else [],
        "lines": [list(record.values()) for record in table],
        # A row's id is the same in every run, so these make a chart over commits.
        "figures": {
            f"{record['id']}/{name}": record[name]
            for record in table
            for name in _CHARTED
            if record.get(name) is not None
        },
    }
