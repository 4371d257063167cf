"""The names of `compile_step`'s techniques, for code that must not import torch."""

# In the order in which they are checked, applied and shown. A technique comes after those that it needs.
USUAL_TECHNIQUES = "graph masks unpad compile merge attend head direct overlap update fuse".split()  # noqa: SIM905
TECHNIQUE_NAMES = [*USUAL_TECHNIQUES, "fp8", "dequantize"]  # with those that only some steps have
