"""The full route, which decides what a launch does, and the warm route, which remembers it."""
