"""The clock, logging, threads and the interface of checkpointed maps."""
