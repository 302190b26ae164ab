"""Speculative decoding: its rules, when to draft, and the drafters that need no device."""
