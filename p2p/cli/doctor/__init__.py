"""Checks of a machine and of a ring, with no model loaded and vLLM not imported."""
