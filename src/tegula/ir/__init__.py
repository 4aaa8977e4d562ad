"""The tile IR: types, ops, builder, verifier, printer and parser."""
