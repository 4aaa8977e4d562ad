"""Thin adapters, imported only when a framework's arrays appear."""
