"""Run one language model across several machines, on vLLM, over iroh."""
