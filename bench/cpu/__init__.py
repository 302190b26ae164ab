"""What the CPU benchmarks share: llama.cpp in a process of its own, and servers on loopback."""
