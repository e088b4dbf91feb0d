"""Slurm's data model, parsers of its output and configuration, clients and job sources."""
