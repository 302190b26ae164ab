"""What the CPU benchmarks share: memory bandwidth, the peers, and servers on loopback."""
