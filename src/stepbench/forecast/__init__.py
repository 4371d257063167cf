"""A CUDA step's memory, predicted by running it on tensors that have none."""
