"""Clients of slurmctld, slurmrestd and slurmdbd."""
