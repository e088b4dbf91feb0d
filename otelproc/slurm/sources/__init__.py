"""Job sources, which poll Slurm for the jobs of a cluster or of the local node."""
