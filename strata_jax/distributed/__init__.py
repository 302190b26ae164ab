"""Running one pipeline over several hosts."""
