"""Where each value lies, what the buffers in shared memory hold, and where a block's threads wait for each other.

global_barriers.py   orders the accesses to global memory
spaces.py            gives each value its memory space
block_barriers.py    leaves out the barriers that another one serves
buffers.py           gives the rings and the staged tiles their shapes and their lives
allocation.py        gives them, and the exchanges between threads, their addresses
reuse.py             adds the barriers that a second use of those addresses needs
"""
