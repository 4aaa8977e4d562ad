"""Which accesses go through the tensor memory accelerator, and the tensor maps that the host builds for them."""
