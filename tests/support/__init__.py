"""What the tests, the fault harness and the benchmarks share."""
