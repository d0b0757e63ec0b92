"""All access to llama.cpp and ggml."""
