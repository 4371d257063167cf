"""Which rank is at fault. One rank's failure makes the others fail or wait too."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from stepbench.core.job import Outcome
from stepbench.core.numbers import named_ranks


class Ending(BaseModel):
    rank: int
    outcome: Outcome
    lost_a_peer: bool = False


class Answer(BaseModel):
    """To a roll call."""

    collectives: int  # begun so far
    place: str


def failure(endings: Sequence[Ending], answers: Mapping[int, Answer], size: int) -> Outcome:
    """The first that does not follow from another."""
    causes = [ending for ending in endings if not ending.lost_a_peer]
    outcome = (causes or endings)[0].outcome
    if not causes and (silent := [rank for rank in range(size) if rank not in answers]):
        reason = f"{named_ranks(silent)} stopped answering, and the others lost their connection."
        return Outcome(status="crashed", reason=reason, log=outcome.log)
    if outcome.bad_input:  # the request is at fault
        return outcome
    alike = sorted({ending.rank for ending in endings if ending.outcome.reason == outcome.reason})
    return outcome.model_copy(update={"reason": f"{named_ranks(alike)}: {outcome.reason}"})


def overdue(
    earlier: Mapping[int, Answer], answers: Mapping[int, Answer], size: int, timeout: float
) -> Outcome:
    """From the answers at two moments. A rank that waits has begun a collective that another has not."""
    limit = f"--timeout {timeout:g}"
    counts = {rank: answer.collectives for rank, answer in answers.items()}
    behind = [rank for rank in counts if counts[rank] < max(counts.values())]
    moving = any(rank in earlier and earlier[rank].collectives != count for rank, count in counts.items())
    if answers and (silent := [rank for rank in range(size) if rank not in answers]):
        reason = f"{named_ranks(silent)} did not answer when {limit} ran out."
    elif behind and not moving:
        place = answers[behind[0]].place
        reason = f"{named_ranks(behind)} kept the others waiting until {limit} ran out, at {place}."
    else:
        where = f" Rank 0 was at {answers[0].place}." if answers else ""
        reason = f"the ranks took longer than {limit}, and none was behind the others.{where}"
    return Outcome(status="timeout", reason=reason)
