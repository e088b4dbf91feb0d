"""The built-in receivers. This directory is installed as the package `otelproc.receivers`."""
