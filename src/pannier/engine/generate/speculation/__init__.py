"""Speculative decoding. Start at `speculator.py`."""
