"""Divide a script's running time into phases and steps, without any annotation from the script.

1. `timeline.py` cuts time into consecutive segments, one at each hook: fetching a batch, calling a module, a
   backward pass, the optimizer, or the script's own code in between.
2. `clock.py` times the segments. On a GPU it records CUDA events and reads them later, so it does not
   synchronize during training. `first_uses.py` times what only a new shape costs, for a short run to omit.
3. A module call is not always a forward pass: it may be evaluation or a rollout. `dependence.py` finds the
   calls that the training loss depends on, using autograd's graph, and `dataflow.py` for calls that have no
   graph. `loss_end.py` finds where computing the loss ends.
4. `classify.py` uses that to give each segment its phase.
5. `steps.py` groups the segments into steps by the optimizers' updates. It reports each step once all its
   times are known, with the memory that `gauges.py` read at its end.

Beside the times, `work.py` counts a step's samples and tokens, and `flop_probe.py` its FLOPs. `overheads.py`
sums what it spends around its passes, such as the copies and waits that `transfers.py` times.

A typical step looks like this:

  kind    data   other   call      loss      backward   optimizer   other
  phase   data   other   forward   forward   backward   optimizer   (of the next step)
"""
