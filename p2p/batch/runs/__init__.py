"""A run across many SLURM jobs, and the folder that describes it."""
