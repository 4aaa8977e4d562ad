"""Chooses among configurations by timing them."""
