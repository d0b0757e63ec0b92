"""Anthropic's dialect."""

from starlette.routing import Route

from pannier.api.anthropic import messages

routes = [
    Route("/v1/messages", messages.create, methods=["POST"]),
    Route("/v1/messages/count_tokens", messages.count_tokens, methods=["POST"]),
]
