"""Reads YAML, JSON and .env files as their authors typed them."""
