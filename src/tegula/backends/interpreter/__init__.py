"""Runs the IR with NumPy, and checks it as it goes."""
