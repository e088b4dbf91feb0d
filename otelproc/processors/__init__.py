"""The processors, each a thin adapter between a pipeline and the packages that contain the logic."""
