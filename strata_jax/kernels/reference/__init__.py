"""The exact XLA version of each operation, which faster kernel sets are held to."""
