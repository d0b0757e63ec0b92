"""The runner process: a pure scheduler, a thin loop, and the only calls into llama.cpp."""
