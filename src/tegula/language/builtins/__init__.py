"""The functions of `tl` that emit IR themselves. Those for single elements are in `math`, which is a public name."""
