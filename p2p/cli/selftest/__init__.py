"""`p2p selftest`."""
