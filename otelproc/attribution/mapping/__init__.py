"""The mapping from GPUs to Slurm's GRES indices."""
