"""The checks that a build of llama.cpp goes through before it is used."""
