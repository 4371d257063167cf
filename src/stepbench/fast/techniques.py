"""Which techniques a step uses, and why it leaves out the others."""

import contextlib
from collections.abc import Iterable, Iterator

from stepbench.core.errors import unknown

TECHNIQUES = {
    "graph": "the step is replayed as one CUDA graph",
    "masks": "transformers may drop an attention mask that the batch proves idle",
    "compile": "torch.compile makes the kernels",
    "merge": "linear layers with the same input run as one product, and a block's weights are cast at once",
    "attend": "attention runs on kernels of our own, in one launch each way, and skips what a mask hides",
    "head": "the last linear layer and cross-entropy share one padded copy of the logits",
    "direct": "gradients of linear layers and embeddings bypass autograd, and are used as they come",
    "overlap": "weight gradients and their updates run beside the rest of the backward pass",
    "update": "Adam runs inside the graph, and reads gradients in the type they were computed in",
    "fuse": "Adam runs inside the products that make the weights' gradients, which are never stored",
}
_NEEDS = {
    "masks": ["graph"],
    "overlap": ["graph", "direct"],
    "update": ["graph"],
    "merge": ["compile"],
    "attend": ["compile"],
    "fuse": ["update", "direct"],
}


class Techniques:
    def __init__(self, without: Iterable[str]) -> None:
        self._left_out: dict[str, str] = {}
        self._idle: dict[str, str] = {}
        self.details: dict[str, str] = {}
        for name in without:
            if name not in TECHNIQUES:
                raise unknown("technique", name, TECHNIQUES)
            self.leave_out(name, "it was not asked for")

    def __contains__(self, name: str) -> bool:
        return name not in self._left_out

    def can_act(self, name: str) -> bool:
        return all(one in self for one in (name, *_NEEDS.get(name, ())))

    def leave_out(self, name: str, reason: str) -> None:
        """For good. The first reason stands."""
        self._left_out.setdefault(name, reason.rstrip("."))

    def note_idle(self, name: str, reason: str | None) -> None:
        """It had no effect on the latest batch, and stays on for the next."""
        if reason is None:
            self._idle.pop(name, None)
        else:
            self._idle[name] = reason.rstrip(".")

    @contextlib.contextmanager
    def suspended(self, names: Iterable[str]) -> Iterator[None]:
        added = [name for name in names if name in self]
        self._left_out.update(dict.fromkeys(added, "it is under suspicion"))
        try:
            yield
        finally:
            for name in added:
                del self._left_out[name]

    def reasons(self) -> dict[str, str]:
        """Why each technique that had no part in the latest call had none."""
        found = {**self._idle, **self._left_out}
        for name, needs in _NEEDS.items():
            if name in self and (needed := next((one for one in needs if one in found), None)):
                found[name] = f"it needs `{needed}`"
        return {name: found[name] for name in TECHNIQUES if name in found}

    def explain(self, planned: bool) -> str:
        reasons, lines = self.reasons(), []
        for name, meaning in TECHNIQUES.items():
            if name in reasons:
                lines.append(f"{name:8} left out: {reasons[name]}.")
            else:
                detail = f" ({self.details[name]})" if name in self.details else ""
                lines.append(f"{name:8} {'to be tried' if planned else 'used'}: {meaning}{detail}.")
        return "\n".join(lines)
