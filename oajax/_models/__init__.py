"""The models that the demo and the benchmark run."""
