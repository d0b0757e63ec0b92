"""OpenAI's dialect."""

from starlette.routing import Route

from pannier.api.openai import chat, completions, models, responses, transcriptions

routes = [
    Route("/v1/chat/completions", chat.create, methods=["POST"]),
    Route("/v1/completions", completions.create, methods=["POST"]),
    Route("/v1/responses", responses.create, methods=["POST"]),
    Route("/v1/responses/compact", responses.compact, methods=["POST"]),
    Route("/v1/audio/transcriptions", transcriptions.create, methods=["POST"]),
    Route("/v1/models", models.list_all),
    Route("/v1/models/{name:path}", models.retrieve),
]
