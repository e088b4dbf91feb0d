"""The `prometheus` receiver."""
