"""Every patch of vLLM, and every use of its private names. Contract tests hold each in place."""
