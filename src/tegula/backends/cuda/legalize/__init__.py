"""Rewrites that bring tile IR into the forms that the GPU and the later passes are good at."""
