"""OTLP codecs."""
