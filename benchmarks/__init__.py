"""Benchmarks that need other people's packages. `tegula bench` has those that need none."""
