"""The batch model that pipelines carry. This package performs no I/O."""
