# One card holds what fits, and the CPU computes the other experts.
platform: gpu
devices: 1
