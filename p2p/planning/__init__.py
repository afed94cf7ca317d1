"""The cost model, and what is decided with it: cuts, pacing and draft lengths. No I/O."""
