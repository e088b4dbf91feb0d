"""GPU identity, exporter profiles and normalized readings."""
