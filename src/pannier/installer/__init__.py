"""Chooses, fetches, builds and keeps the engines: the builds of llama.cpp that Pannier loads."""
