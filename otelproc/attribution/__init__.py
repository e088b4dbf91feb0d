"""Determine which job held which GPU at the timestamp of a sample."""
