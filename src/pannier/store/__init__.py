"""Names, manifests, blobs, registries, Modelfiles, GGUF headers and importers."""
