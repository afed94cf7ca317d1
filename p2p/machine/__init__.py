"""This machine's devices and compilers, found without torch."""
