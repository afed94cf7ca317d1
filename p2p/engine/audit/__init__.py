"""A pool's auditor: computes members' layers again, on the leader's CPU."""
