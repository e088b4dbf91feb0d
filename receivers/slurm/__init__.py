"""The `slurm` receiver."""
