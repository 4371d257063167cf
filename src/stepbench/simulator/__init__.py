"""The simulated GPU of `estimate`. It predicts a step's memory by running the step on fake tensors.

- `context.simulate_gpu` is the entry point.
- `device/` makes PyTorch on a CPU run the operators that it would run on CUDA, and logs their allocations.
- `memory/` replays that allocation trace through a model of the caching allocator.
- For a whole script, `device/guessing` answers reads of unknown values. `script/simulation` drives it.
- `roofline` gives a lower bound on the step's time.
"""
