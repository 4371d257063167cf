"""The engine inside a script's own loop, where no `loss_fn` marks the start and the end of a step.

A step runs in one of three forms, which `engine.py` chooses between:

    as a tape      All from the model's call to `backward` is recorded (`deferral.py`), and runs only then, as
                   in `compile_step`. Large outputs that the script holds are computed only if it reads them
                   (`postponed.py`).
    split          For a script that needs a value before its `backward`. The tape ends with the model's call,
                   and its forward and backward pass are two CUDA graphs (`split_pass.py`).
    by blocks      The script runs on real tensors, with the model's blocks compiled (`blocks.py`). This is
                   for such a script where there can be no graphs, and for FSDP.

`check.py` compares each form with eager code before training relies on it. `grad_buffer.py` hands a
graph's gradients to the script and clips them, and `update.py` runs Adam. `graph_memory.py` leaves the script
the memory that it needs.
"""
