"""The `health` processor."""
