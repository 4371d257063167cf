"""Internals of Lightning's Trainer."""

from typing import Any

from stepbench.base.patches import Patch


def validating_after_each_batch(trainer: Any) -> list[Patch]:
    """Return patches that replace the trainer's schedule of validation, be it by steps, epochs or time."""
    schedule = {"val_check_batch": 1, "check_val_every_n_epoch": None, "_val_check_time_interval": None}
    return [(trainer, name, value) for name, value in schedule.items() if hasattr(trainer, name)]
