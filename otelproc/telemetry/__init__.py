"""The service's own metrics and diagnostics."""
