"""Other people's kernels, as their packages launch them, under Triton and under Tegula's alias."""
