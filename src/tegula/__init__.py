"""Tegula, a tile-kernel compiler."""
