"""The scheduler's process: vLLM's engine, with the ring for its workers."""
