"""The HTTP API on the status server."""
