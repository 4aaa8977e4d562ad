"""Workloads that no optimisation was led by. They show whether a gain on the others carries over."""
