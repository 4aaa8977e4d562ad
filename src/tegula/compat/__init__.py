"""Runs programs and packages that were written for Triton, unchanged."""

from tegula.compat.alias import install, run_script

__all__ = ["install", "run_script"]
