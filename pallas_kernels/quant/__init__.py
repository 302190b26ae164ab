"""GGUF's storage types: their formats, their decoders, and their layouts on a card."""
