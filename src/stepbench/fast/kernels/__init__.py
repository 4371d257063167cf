"""Triton kernels. They are imported on first use, since Triton comes with CUDA builds of torch only."""
