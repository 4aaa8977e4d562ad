"""Turns tiles into loops over vectors.

schedule        which ops share a loop nest, and which tiles are stored in `scratch` memory
nests, sweeps   fused loops at the vector width, with `windows` to find where they need no mask
tiles           any elements of any value, with `slopes` and `leads` for addresses that hold divisions
copies          tiles that are written as they are, joined or reshaped
transposition   for a nest that runs across its stored tiles
streams         prefetches for the next row or tile
"""
