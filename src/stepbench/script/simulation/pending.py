"""Say what a script has prepared and not yet done: loaders, optimizers, evaluation and later stages."""

import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from stepbench.axes.optimizer import params_of
from stepbench.script.simulation import own_code
from stepbench.script.simulation.answer import Seen
from stepbench.script.simulation.feed import Feed, rows_of
from stepbench.script.simulation.unreached import UnreachedSites


class Prepared:
    """What the script has made, and the lines that it has reached. The session's hooks fill it in."""

    def __init__(self) -> None:
        self.sites = UnreachedSites()
        self.loaders = weakref.WeakKeyDictionary[DataLoader[Any], list[own_code.Line]]()  # where each is made
        self.optimizers = weakref.WeakSet[torch.optim.Optimizer]()
        self.steps = Counter[int]()  # by the optimizer's id
        self.saw_eval_mode = False  # a pass without gradients may also be a part of each training step

    def pending(self, seen: Seen, has_ended: bool = False) -> list[str]:
        """Describe what is not yet done.

        If the script `has_ended` with no epoch cut short, what it has left undone is no part of the real run.
        """
        if has_ended and not seen.progress.ends_epochs:
            return []
        was_cut = not has_ended or seen.progress.has_cut_epoch  # and not just stopped by its trainer
        pending = []
        evaluated = [feed for feed in seen.feeds.values() if feed.evaluates]
        for loader in list(self.loaders) if was_cut else ():
            if _may_need_more(seen, loader, evaluated):
                pending.append(f"a DataLoader with batches of {rows_of(loader):,} was never used")
        # A pass in eval mode without a loader may be only a check of shapes, or a sample.
        line = None if self.saw_eval_mode and evaluated else self.sites.evaluation(of_trainers=False)
        if was_cut and (seen.has_trainer or not self.saw_eval_mode):
            line = line or self.sites.evaluation(of_trainers=True)
        if line:
            pending = [f"{line} looks like evaluation, and was not reached"]
        elif was_cut and not has_ended and (line := self.sites.later_stage()):
            pending.append(f"{line} makes another DataLoader or trains again, and was not reached")
        return list(dict.fromkeys([*pending, *self._idle_optimizers(seen)]))

    def _idle_optimizers(self, seen: Seen) -> Iterator[str]:
        steady = [optimizer for key, optimizer in seen.optimizers.items() if self.steps[key] > 1]
        stepped = {id(weight) for optimizer in steady for weight in params_of(optimizer)}
        for optimizer in self.optimizers:
            if not stepped.issuperset(map(id, params_of(optimizer))):
                yield f"the optimizer {type(optimizer).__name__} did not get to its second step"


def _may_need_more(seen: Seen, loader: DataLoader[Any], evaluated: list[Feed]) -> bool:
    """Whether the loader has not been used, and has a larger batch than those that were evaluated."""
    used = (feed.loader for feed in seen.feeds.values() if feed.is_used)
    if any(loader.dataset is other.dataset and rows_of(loader) <= rows_of(other) for other in used):
        return False
    if rows_of(loader) > max((rows_of(feed.loader) for feed in evaluated), default=0):
        return True
    return seen.feed_of(loader).largest > max(feed.largest for feed in evaluated)
