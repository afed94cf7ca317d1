"""`p2p estimate`."""
