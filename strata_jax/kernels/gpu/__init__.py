"""The kernel set for NVIDIA cards, over the package `pallas_kernels`."""
