# One card holds what fits, and the CPU computes the other experts.
platform: gpu
devices: 1
cards: 3060 # a common one, with 12 GB: what `plan` assumes on a machine with no GPU
