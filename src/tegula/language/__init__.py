"""The tile language."""
