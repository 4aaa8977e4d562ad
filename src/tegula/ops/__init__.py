"""Ops written in the tile language."""
