"""Importing a Transformers model's safetensors as a GGUF."""
