"""Predicts whether a model fits some devices, and how fast it runs there, from its config."""
