"""What the GPU benchmarks share: compiling with no card, timed kernels, and runs of the whole engine."""
