"""Cutting checkpoints into shards, and finding a stage's weights."""
