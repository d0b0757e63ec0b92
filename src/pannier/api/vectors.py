"""Embeddings and reranking, in the shapes of Ollama, OpenAI, Jina and Cohere."""

import secrets
import struct
from typing import Any, Literal

from msgspec import Struct
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from pannier.api import fields
from pannier.api.answers import compute
from pannier.api.http import backend, json_reply, read
from pannier.chat.request import Embeddings
from pannier.errors import InvalidRequestError
from pannier.store.model import StoredModel


class _Shared(Struct):
    model: str = ""
    options: dict[str, Any] = {}
    keep_alive: fields.KeepAlive = None


class EmbedBody(_Shared):
    input: Any = ""
    truncate: bool = True
    dimensions: int = 0

    def texts(self) -> list[str]:
        if isinstance(self.input, str):
            return [self.input] if self.input else []
        return list(map(_text, self.input if isinstance(self.input, list) else [self.input]))


def _text(given: Any) -> str:
    if isinstance(given, dict):
        fields.refuse("only text is embedded", image=given.get("image"), audio=given.get("audio"))
        given = given.get("text")
    if not isinstance(given, str):
        raise InvalidRequestError(
            "invalid input type; give a string or an array of strings, not token ids "
            "(LangChain's OpenAIEmbeddings needs check_embedding_ctx_length=False)"
        )
    return given


class OldEmbedBody(_Shared):
    prompt: str = ""


class OpenAiEmbedBody(EmbedBody):
    input: Any = []
    truncate: bool = False
    encoding_format: Literal["float", "base64", ""] = "float"

    def texts(self) -> list[str]:
        return [""] if self.input == "" else super().texts()


class _Document(Struct):
    text: str


class RerankBody(_Shared, kw_only=True):
    query: str
    documents: list[str | _Document]
    top_n: fields.Count | None = None
    return_documents: bool = True
    truncate: bool = True
    rank_fields: list[str] = []


async def embed(http: HttpRequest) -> Response:
    body = await read(http, EmbedBody)
    result = await _embed(http, body)
    usage = result.usage
    metrics = {"total_duration": usage.total_ns, "load_duration": usage.load_ns}
    return json_reply(
        {"model": body.model, "embeddings": result.vectors, **metrics, "prompt_eval_count": usage.prompt_tokens}
    )


async def embed_old(http: HttpRequest) -> Response:
    old = await read(http, OldEmbedBody)
    body = EmbedBody(old.model, old.options, old.keep_alive, old.prompt, truncate=False)
    result = await _embed(http, body, normalize=_old_route_normalizes(backend(http).store.get(old.model)))
    return json_reply({"embedding": next(iter(result.vectors), [])})


def _old_route_normalizes(model: StoredModel) -> bool:
    """Ollama's rule, kept so that new vectors match those that an index already holds."""
    metadata = model.header.metadata
    architecture = metadata.get("general.architecture")
    stated = metadata.get(f"{architecture}.normalize_embeddings")
    if architecture in ("nomic-bert", "nomic-bert-moe"):
        return stated is True
    return architecture != "bert" or (metadata.get("tokenizer.ggml.model") == "bert" and stated is not False)


async def embed_openai(http: HttpRequest) -> Response:
    body = await read(http, OpenAiEmbedBody)
    if not body.texts():
        raise InvalidRequestError("input is empty; give a string or an array of strings")
    result = await _embed(http, body)
    packed = body.encoding_format == "base64"  # bytes are encoded as base64
    data = [
        {"object": "embedding", "index": index, "embedding": struct.pack(f"<{len(row)}f", *row) if packed else row}
        for index, row in enumerate(result.vectors)
    ]
    usage = {"prompt_tokens": result.usage.prompt_tokens, "total_tokens": result.usage.prompt_tokens}
    return json_reply({"object": "list", "data": data, "model": body.model, "usage": usage})


async def _embed(http: HttpRequest, body: EmbedBody, *, normalize: bool = True) -> Embeddings:
    return await compute(
        http,
        body.model,
        lambda service, caller, on_count: service.embed(
            body.model,
            body.texts(),
            truncate=body.truncate,
            dimensions=body.dimensions if body.dimensions > 0 else None,
            normalize=normalize,
            options=body.options,
            keep_alive_s=fields.keep_alive_s(body.keep_alive),
            caller=caller,
            on_count=on_count,
        ),
    )


async def rerank(http: HttpRequest) -> Response:
    body = await read(http, RerankBody)
    fields.refuse("put all that counts in each document's text", rank_fields=set(body.rank_fields) - {"text"})
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    keep_alive_s = fields.keep_alive_s(body.keep_alive)
    scores = await compute(
        http,
        body.model,
        lambda service, caller, on_count: service.rerank(
            body.model,
            body.query,
            texts,
            truncate=body.truncate,
            options=body.options,
            keep_alive_s=keep_alive_s,
            caller=caller,
            on_count=on_count,
        ),
    )
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index, score in sorted(enumerate(scores.relevance), key=lambda pair: -pair[1])[: body.top_n or None]
    ]
    usage = {"prompt_tokens": scores.usage.prompt_tokens, "total_tokens": scores.usage.prompt_tokens}
    return json_reply({"id": secrets.token_hex(12), "model": body.model, "results": results, "usage": usage})


routes = [
    Route("/api/embed", embed, methods=["POST"]),
    Route("/api/embeddings", embed_old, methods=["POST"]),
    Route("/v1/embeddings", embed_openai, methods=["POST"]),
    *(Route(f"{prefix}/rerank", rerank, methods=["POST"]) for prefix in ("", "/api", "/v1", "/v2")),
]
