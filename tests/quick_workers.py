"""The shared server imports this, for all its workers."""

from stepbench.meters import cpu_load

# Hundreds of workers would each sleep through it. The other tests load the CPU anyway.
cpu_load._SHORTEST_WINDOW_S = 0.0
