"""From scheduled IR and its layouts to CUDA C++."""
