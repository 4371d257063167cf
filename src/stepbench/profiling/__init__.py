"""Where a step's time goes, and why."""
