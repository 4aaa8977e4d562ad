"""Everyday kernels, written as Triton's users write them.

A module holds kernels, launchers and `CONFIGS`, the launch keywords worth timing on a GPU. A launcher takes contiguous
arrays, results included, and one such dictionary. Only the imports name Tegula, so the same text runs under Triton.
"""
