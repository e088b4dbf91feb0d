"""Waste policies: warn the owners of jobs that waste GPUs, and cancel idle jobs."""
