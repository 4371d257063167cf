"""A process that ended before it had said how its job went."""

import signal

from stepbench.core.job import Outcome


def abrupt_end(exit_code: int) -> Outcome:
    """A negative code is a signal."""
    if exit_code >= 0:
        return Outcome(
            status="crashed", reason=f"the process exited with status {exit_code} before it was done."
        )
    name = next((known.name for known in signal.Signals if known == -exit_code), f"signal {-exit_code}")
    hint = " The system does that when RAM runs out." if -exit_code == signal.SIGKILL else ""
    return Outcome(status="crashed", reason=f"the process was killed by {name}.{hint}")
