"""Disk queues and the checkpoint database."""
