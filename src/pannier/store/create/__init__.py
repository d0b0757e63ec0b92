"""Making a model: from a Modelfile to the request, and from the request's files to layers and a manifest."""
