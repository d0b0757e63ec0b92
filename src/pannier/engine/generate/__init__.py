"""The loop of a model that generates: prefill, decode, sampling, grammars and speculative decoding."""
