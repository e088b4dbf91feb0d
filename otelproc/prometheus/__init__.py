"""Prometheus codecs, and the translation of batches to samples."""
