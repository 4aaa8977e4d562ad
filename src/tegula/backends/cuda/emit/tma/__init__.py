"""C++ for copies through TMA."""
