"""What `p2p serve` adds to vLLM's server: health, a queue limit, metrics and the ring's page."""
