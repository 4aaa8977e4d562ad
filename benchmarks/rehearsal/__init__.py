"""Runs a program that was written for a GPU where there is none, to see what it would launch on an H100.

Its tensors have their full sizes, so kernels are specialised as they would be there. Nothing of any size is computed.
"""
