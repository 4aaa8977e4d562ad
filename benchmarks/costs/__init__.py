"""Measures the ops' candidate tiles on a GPU, and fits the cost model's rates to the times."""
