"""The ops' kernels, planners and gradient rules. Nothing here knows a framework."""
