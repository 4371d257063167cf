"""`tune`: search, prove the leader, and keep the results whole throughout."""

import dataclasses

from stepbench.core.errors import UsageError
from stepbench.core.job import Facts
from stepbench.core.results import Comparison, Results, Row
from stepbench.core.tuned import Tuning
from stepbench.study import grid
from stepbench.study.base import GridStudy
from stepbench.study.launcher import Launcher, OutOfTime
from stepbench.study.ledger import stopping_rule
from stepbench.study.out_file import OutFile
from stepbench.study.survey import Surveyed, preload_for_rows
from stepbench.study.tuning import findings
from stepbench.study.tuning.bench import Bench
from stepbench.study.tuning.goal import Goal
from stepbench.study.tuning.proof import Proof
from stepbench.study.tuning.script import training_script
from stepbench.study.tuning.search import Search
from stepbench.study.tuning.space import Choice, Space
from stepbench.study.tuning.trainer import training_arguments
from stepbench.study.tuning.trial import Trial, is_costly

_MOST_SET_UPS = 20_000


class TuneStudy(GridStudy):
    _proof: Proof | None = None

    def _prepare_files(self) -> None:
        emit, out = self._settings.emit, self._settings.out
        self._script = OutFile(emit, False, self._listener.notice, "--emit") if emit else None
        if emit and out and emit.resolve() == out.resolve():
            raise UsageError(f"--emit {emit} would replace --out. Name another.")

    def _plan(self, facts: Facts, models: list[Surveyed]) -> list[grid.Planned]:
        (model,) = models
        if model.failure:
            raise UsageError(model.failure.reason)
        self._goal = Goal.of(self._request, facts)
        self._space = Space(self._request, facts, model, self._goal.fx_budget)
        if self._space.size > _MOST_SET_UPS:
            raise UsageError(f"there are {self._space.size:,} set-ups, and the limit is {_MOST_SET_UPS:,}.")
        self._choices: dict[str, Choice] = {}
        planned: dict[str, grid.Planned] = {}
        for choice in self._space.choices():
            entry = self._space.planned(choice)
            if entry.id not in planned:
                self._choices[entry.id], planned[entry.id] = choice, entry
        own = {name: values for name, values in self._request.axes.items() if name != "memory_budget"}
        for notice in grid.idle_axes(dataclasses.replace(self._request, axes=own), list(planned.values())):
            self._listener.notice(notice)
        return list(planned.values())

    def _carry_out(self, launcher: Launcher, facts: Facts, planned: list[grid.Planned]) -> None:
        self.planned_rows = [entry.blank_row() for entry in planned]
        self._tuning = self.results.tuning = Tuning(
            space=self._space.values, set_ups=len(planned), defaults=planned[0].id
        )
        self.results.settings["memory_budget"] = self._goal.peak_cap
        self._note_caps(facts)
        earlier = self._out.resumable(self.results, planned) if self._out else None
        if self._settings.dry_run:
            return
        preload_for_rows(self._request, launcher, any(is_costly(entry.variant) for entry in planned))
        self._bench = Bench(
            launcher, self._settings, facts, self._goal, self._announce, self._listener.finished
        )
        self._search = Search(
            self._space, self._goal, self._bench, self._deadline, self._settings.rounds, self._save
        )
        for row in earlier.rows if earlier else ():
            if row.status != "timeout" and row.source == "measured":
                self._search.add(self._choices[row.id], row)
        try:
            self._search_and_prove(earlier)
        except OutOfTime:
            self._listener.notice(
                "--time-limit was reached. With --out, --resume goes on from here."
                if self._search.trials
                else "--time-limit was reached before the first trial had finished. Raise it."
            )
        finally:
            if self._search.trials:
                self._emit()
                self._save()

    def _note_caps(self, facts: Facts) -> None:
        cap, capacity = self._goal.process_cap, self._goal.capacity
        if cap and not facts.gpu:
            self._listener.notice(
                "On a CPU, the cap bounds the process's RAM, PyTorch's too. --memory-budget bounds tensors."
            )
        elif cap and capacity and capacity < cap:
            self._listener.notice("This GPU has less memory than the cap, so its own is the limit.")
        if self._settings.gpu:
            self._listener.notice("--gpu gives only its memory: times are those of this machine.")

    def _search_and_prove(self, earlier: Results | None) -> None:
        final = earlier.tuning.final if earlier and earlier.tuning else []
        if not all(row.id in self._search.trials for row in final):  # the model has changed since
            final = []
        rule = stopping_rule(self._settings.rounds, earlier if final else None)
        self.results.settings["sequential"] = rule.sequential
        while True:
            self._proof = None
            self._search.run()
            standings = self._search.standings()
            if not (standings.baseline and standings.leader):
                return
            pair = list(dict.fromkeys([standings.baseline, standings.leader]))
            self._proof = Proof(self._search, self._bench, pair, rule, final, self._save)
            if self._proof.run():
                return

    def _announce(self, stage: str, row: Row) -> None:
        self._listener.planned([self.planned_rows[0], row])
        stage = f"{stage} {len(self._search.trials) + 1}" if stage == "trial" else stage
        self._listener.trying(stage, row, self.planned_rows[0])

    def _save(self) -> None:
        self._publish()
        if self._out:
            self._out.save(self.results)

    def _publish(self) -> None:
        search, tuning, proof = self._search, self._tuning, self._proof
        if proof and not all(trial.can_win for trial in proof.pair):
            proof = None
        standings = search.standings()
        moves = search.moves(standings)
        baseline, winner = standings.baseline, standings.leader
        leader, best = proof.pair[-1] if proof else winner, winner.row if winner else None
        if proof:
            position = -1 if proof.leader_wins() else 0
            winner, row = proof.pair[position], proof.rows[position]
            best = row if row.versus_baseline or (row.processes and not position) else winner.row
        if best and baseline and winner and winner is not baseline and not best.versus_baseline:
            best = best.model_copy(update={"versus_baseline": _from_trials(baseline, winner)})

        self.results.rows, self.results.best = [trial.row for trial in search.trials.values()], best
        tuning.baseline = baseline.row.id if baseline else None
        tuning.final, tuning.proven = (proof.rows if proof else []), bool(proof and proof.has_intervals)
        tuning.job_s = proof.job_seconds() if proof and self._goal.train_steps else {}
        tuning.contributions = findings.contributions(search, baseline, winner) if baseline and winner else []
        tuning.frontier, tuning.lost = findings.frontier(search), findings.why_lost(search, leader, winner)
        tuning.over_cap = [key for key, trial in search.trials.items() if trial.excess]
        tuning.skipped = moves.skipped
        self.results.unfinished = [self._space.planned(choice).id for choice in moves.open]
        if best and self._request.models[0].library == "transformers":
            tuning.training_arguments, tuning.not_in_trainer = training_arguments(
                best, self.results.environment
            )

    def _emit(self) -> None:
        self._publish()
        if self._script and (best := self.results.best):
            settings = dataclasses.replace(self._settings, device=self.results.environment["device"])
            spec, proven = self._request.models[0], self._tuning.proven
            text = training_script(best, spec, settings, self._goal.allocator_bytes, proven)
            self._tuning.script = self._script.put(text)


def _from_trials(baseline: Trial, winner: Trial) -> Comparison:
    """Trials are not interleaved, and the winner was picked by them, so this has no interval or verdict."""
    (whole,) = findings.between([baseline.row, winner.row])
    return Comparison(baseline=baseline.row.id, speedup=whole.speedup, memory_saved=whole.memory_saved)
