"""From tile IR to a cubin, through scheduled IR and CUDA C++."""
