"""How much of the GPU one program gets: its warps, and the blocks of a cluster."""
