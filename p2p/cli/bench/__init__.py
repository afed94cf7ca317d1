"""The emulated network and the benchmarks."""
