"""The process in which W&B's client logs one run: `python -m ... ORDER.json ANSWER.json`."""

import json
import sys
from pathlib import Path
from typing import Any

from stepbench.core.errors import summary
from stepbench.core.extras import import_extra
from stepbench.core.files import write_atomically


def _log(order: dict[str, Any]) -> str:
    wandb = import_extra("wandb", "--wandb")
    run = wandb.init(
        project=order["project"],
        job_type=order["config"]["command"],
        config=order["config"],
        # These would describe this process, and not the measurement.
        settings=wandb.Settings(console="off", save_code=False, x_disable_stats=True, x_disable_meta=True),
    )
    if run.disabled:
        raise RuntimeError("W&B is disabled, by WANDB_MODE or by `wandb disabled`")
    table = wandb.Table(columns=order["columns"], data=order["lines"], allow_mixed_types=True)
    run.log({"results": table, **order["figures"]})
    place = f"offline, in {Path(run.dir).parent}" if run.offline else str(run.url)
    run.finish()
    return place


def _main(order: Path, answer: Path) -> None:
    try:
        said = {"place": _log(json.loads(order.read_text()))}
    except Exception as error:
        said = {"error": summary(error, 300)}
    write_atomically(answer, json.dumps(said))


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
