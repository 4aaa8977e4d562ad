"""From a signature to loaded machine code, and what is kept of it in memory and on disk."""
