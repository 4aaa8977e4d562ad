"""Whole training steps under `torch.compile`, with stock Inductor's kernels compiled by Triton and by Tegula."""
