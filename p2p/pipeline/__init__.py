"""A rank from start to end: devices, meeting, handshake, weights, engine."""
