"""A simulated cluster, which provides the input of `otelproc demo` and of the benchmarks."""
