"""C++ for reductions and scans, within a block and across a cluster."""
