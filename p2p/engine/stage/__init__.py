"""A worker's process: one stage's layers."""
