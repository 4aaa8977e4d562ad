"""C++ for matrix products."""
