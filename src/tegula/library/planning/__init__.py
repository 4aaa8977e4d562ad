"""What all ops share: their declaration, their operands, and the plans that allocate and launch."""
