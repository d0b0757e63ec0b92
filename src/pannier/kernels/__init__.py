"""CPU kernels, written in Python and compiled by LLVM. They know addresses and sizes, and nothing of llama.cpp."""
