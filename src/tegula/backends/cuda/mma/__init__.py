"""Which instruction multiplies each dot, and how the warps divide its result."""
