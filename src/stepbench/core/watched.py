"""What `watch` adds to a row."""

from stepbench.core.record import Record


class Watch(Record):
    exit_status: int
