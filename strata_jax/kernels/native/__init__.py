"""Native CPU kernels: C++ in `src/`, built at install time, and the code that loads it."""
