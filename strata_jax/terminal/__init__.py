"""The terminal side of `generate` and `chat`: their flags, what they read and what they show."""
