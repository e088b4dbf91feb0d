"""The reader that builds reports from series in Prometheus."""
