"""The benchmarks that a project already has, written for asv or for pytest-benchmark."""
