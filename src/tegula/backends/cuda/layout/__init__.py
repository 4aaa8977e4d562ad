"""Which thread holds which element, where it lies in shared memory, and the rewrites that depend on knowing it."""
