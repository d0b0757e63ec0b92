"""Ollama's dialect."""

from pannier.api.ollama import generation, models, status

routes = [*generation.routes, *models.routes, *status.routes]
