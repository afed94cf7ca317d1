"""Kernels that numba compiles for this machine's processor. They import no vLLM."""
