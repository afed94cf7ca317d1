"""The prompt files and results of `p2p generate`."""
