"""A dot: its `operands` are brought to where the `microkernels` want them."""
