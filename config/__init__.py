"""The example files that `otelproc examples` writes."""
