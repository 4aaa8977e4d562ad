"""Analyses and rewrites that hold for every target."""
