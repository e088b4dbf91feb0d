"""The Prometheus exporters."""
