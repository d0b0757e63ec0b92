"""What each step does, and what the KV cache holds. Pure: no clock, no I/O and no native call."""
