"""Replicas on SLURM, and the fleet."""
