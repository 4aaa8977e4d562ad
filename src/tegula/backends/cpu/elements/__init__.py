"""What an op does to one vector of elements: its arithmetic, its conversions and its accesses to memory."""
