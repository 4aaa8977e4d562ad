"""From tile IR to machine code, through LLVM."""
