"""Passive health checks: the rules that evaluate GPU and node metrics, and their state. No I/O."""
