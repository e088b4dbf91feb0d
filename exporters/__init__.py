"""The built-in exporters. This directory is installed as the package `otelproc.exporters`."""
