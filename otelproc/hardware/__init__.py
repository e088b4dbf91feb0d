"""Readers of the local node's GPUs, ports and file systems."""
