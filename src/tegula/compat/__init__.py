"""The triton alias."""
