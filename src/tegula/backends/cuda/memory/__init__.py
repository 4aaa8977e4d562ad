"""Where each buffer lies in shared memory, and where a block's threads wait for each other."""
