"""Batch jobs: `data` reads the rows, a `worker` answers them, `runs` spreads them over SLURM."""
