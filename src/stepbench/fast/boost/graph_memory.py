"""Keeping a script's CUDA graphs from taking the memory that the rest of the script needs.

Graphs keep their activations' memory in a pool of their own, where an eager script would free it after each
backward pass. So an optimizer or an evaluation that fitted before may no longer fit.
"""

from stepbench.fast.boost.grad_buffer import GradBuffer
from stepbench.fast.config import StepConfig
from stepbench.fast.cudagraph.tape_runner import TapeRunner

MARGIN = 3  # something is large unless this many times its size is free
_NO_ROOM = "with its memory pool, too little memory would be left for the gradients and the optimizer"


class GraphMemory:
    """Looks at the free memory after each capture, and drops the graphs when something else may need it."""

    def __init__(self, config: StepConfig, runner: TapeRunner, grad_buffer: GradBuffer) -> None:
        self._config, self._runner, self._grad_buffer = config, runner, grad_buffer
        self._free_bytes: int | None = None
        self._captures, self._is_tight = 0, False
        self._as_written_bytes = config.gpu.peak_above_now() if config.gpu else 0  # that a step has needed

    def after_pass(self, is_split: bool = False) -> None:
        """`is_split` says that the script computes a part of each pass itself, outside the graphs' pool."""
        if self._config.gpu and self._captures != self._runner.captures:
            self._captures, (free, held) = self._runner.captures, self._config.gpu.spare_memory()
            self._free_bytes, self._is_tight = free, free < MARGIN * held
            if free < self.needed_bytes() + (self._as_written_bytes if is_split else 0):
                self._runner.give_up_graphs(_NO_ROOM)

    def needed_bytes(self) -> int:
        """Room for the next pass's gradients, and for the temporaries of an optimizer that is not fused."""
        return 2 * sum(param.nbytes for param in self._config.trainable())

    def make_room(self) -> None:
        """Before work outside the graphs, free the gradients' buffer, and the graphs if they hold much."""
        self._grad_buffer.release()
        if self._is_tight:
            self._is_tight = False
            self._runner.drop_graphs()

    def easily_fits(self, size_bytes: int) -> bool:
        if self._config.gpu and self._free_bytes is None:
            self._free_bytes = self._config.gpu.spare_memory()[0]
        return self._free_bytes is None or MARGIN * size_bytes < self._free_bytes
