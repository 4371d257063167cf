"""What a study tells whoever is watching. This listener ignores it all."""

from typing import NamedTuple, Self

from stepbench.core.results import Row


class Left(NamedTuple):
    """The least that the stopping rule needs, with the process that is starting."""

    processes: int
    seconds: float | None
    adaptive: bool  # unclear rows will get more rounds


class Listener:
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def notice(self, text: str) -> None:
        """Something that the user should know, and that belongs to no row."""

    def preparing(self) -> None:
        """Imports and the checks of the request have begun."""

    def planned(self, rows: list[Row]) -> None:
        """The grid is known."""

    def started(self, row: Row, round_index: int, done: int, left: Left) -> None:
        """A process begins."""

    def making(self, row: Row, done: int, rows: int) -> None:
        """The estimates for a row begin, or its trace."""

    def trying(self, stage: str, row: Row, defaults: Row) -> None:
        """A process of a search begins."""

    def hopeless(self, estimate: Row, capacity: int) -> None:
        """A row that is about to be measured is sure to run out of memory."""

    def finished(self, row: Row) -> None:
        """The process that started has ended."""
