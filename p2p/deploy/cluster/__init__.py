"""SLURM: its commands, job scripts, and a pipeline across the nodes of a job."""
