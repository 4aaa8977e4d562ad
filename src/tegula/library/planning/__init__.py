"""What the planners of all ops share: operands, plans, workspaces, copies and pieces of kernels."""
