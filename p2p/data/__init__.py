"""Rows in, results out: what `generate` and every batch command read and write."""
