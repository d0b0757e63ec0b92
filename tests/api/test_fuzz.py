"""Bodies drawn from each route's own schema, some with a value broken. None may cause a 5xx or a cut stream."""

import base64
import io
import json
import os

import msgspec
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from PIL import Image

from pannier.api import previews, team, vectors
from pannier.api.anthropic.messages import MessagesBody
from pannier.api.app import ROUTES
from pannier.api.ollama import generation, models
from pannier.api.openai import chat, completions, response_body
from pannier.store.create.creating import Creation
from tests.support.server import Server, free_port

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "40"))
SEED = int(os.environ.get("FUZZ_SEED", "1"))
BODIES = {
    "/api/generate": generation.GenerateBody,
    "/api/chat": generation.ChatBody,
    "/api/tokenize": generation.TokenizeBody,
    "/api/detokenize": generation.DetokenizeBody,
    "/api/embed": vectors.EmbedBody,
    "/api/embeddings": vectors.OldEmbedBody,
    "/v1/embeddings": vectors.OpenAiEmbedBody,
    **dict.fromkeys(("/rerank", "/api/rerank", "/v1/rerank", "/v2/rerank"), vectors.RerankBody),
    "/v1/chat/completions": chat.ChatBody,
    "/v1/completions": completions.CompletionBody,
    **dict.fromkeys(("/v1/responses", "/v1/responses/compact"), response_body.ResponseBody),
    **dict.fromkeys(("/v1/messages", "/v1/messages/count_tokens"), MessagesBody),
    "/api/show": models.ShowBody,
    "/api/copy": models.CopyBody,
    "/api/delete": models.NamedBody,
    "/api/prune": models.PruneBody,
    "/api/create": Creation,
    **dict.fromkeys(("/api/pull", "/api/push"), models.TransferBody),
    **dict.fromkeys(("/ui/plan", "/ui/offer"), previews.PlanBody),
}
KEY_BODIES = {"/api/keys": ("POST", team.NewKey), "/api/keys/{name:path}": ("PATCH", team.Terms)}
ENDINGS = ('"done":true', "[DONE]", "response.completed", "response.incomplete", "message_stop", '"status":"success"')
ENDINGS += ('"result":', '"problem":')  # of the page's plans


def picture():
    Image.new("RGB", (3, 2)).save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


TEXT = st.sampled_from(["Hi", "Ponder", "Forecast", "[img]", "<|im_end|>", "{{", "\0", " "]) | st.text(max_size=12)
SCALAR = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT
JSON = st.recursive(
    SCALAR, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3), max_leaves=5
)
KEYWORDS = st.sampled_from(["type", "properties", "items", "enum", "required", "anyOf", "$ref", "pattern", "maxLength"])
TYPES = st.sampled_from(["object", "array", "string", "integer", "#"])
SCHEMA = st.recursive(
    st.just({}), lambda inner: st.dictionaries(KEYWORDS, TYPES | inner | JSON, max_size=2), max_leaves=3
)
NUMBER = st.sampled_from([0, 1, 0.5, 2, 20, -1])
OPTION = st.sampled_from(["temperature", "top_k", "top_p", "seed", "stop", "num_ctx", "num_keep", "repeat_last_n"])
# No drawn text ever names a model: a name can name a host.
NAMES = ("model", "source", "destination", "from")
BY_FIELD = {
    "role": st.sampled_from(["user", "assistant", "system", "tool"]),
    "options": st.dictionaries(OPTION, NUMBER | st.integers() | JSON, max_size=2),
    "logit_bias": st.dictionaries(st.integers(0, 400).map(str), st.integers(-100, 100), max_size=2),
    "arguments": st.sampled_from(["{}", '{"a":[1]}', {"a": None}]),
    "keep_alive": st.sampled_from([-1, "1h", 1e30, "soon"]),
    "max_tokens": st.integers(-1, 20),
    "n": st.integers(1, 3),
    "image_url": st.just(picture()),
    "images": st.just([picture()]),
}


def strategy(schema, definitions, field=""):
    if "$ref" in schema:
        return strategy(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "enum" in schema:
        return st.sampled_from(schema["enum"])
    if field in BY_FIELD:
        return BY_FIELD[field]
    if "anyOf" in schema:
        return st.one_of([strategy(each, definitions) for each in schema["anyOf"]])
    if "properties" in schema:
        return structure(schema, definitions)
    if schema.get("type") == "array":
        return st.lists(strategy(schema.get("items", {}), definitions), min_size=1, max_size=3)
    if field == "type":
        return st.sampled_from(["text", "text", "image_url", "tool_use", "tool_result", "thinking"])
    whole = st.integers(schema.get("minimum", -2), 20) | st.integers(schema.get("minimum"), schema.get("maximum"))
    plain = {"string": TEXT, "boolean": st.booleans(), "integer": whole, "number": NUMBER, "object": SCHEMA}
    return (plain | {"null": st.none()}).get(schema.get("type"), TEXT | JSON)


def structure(schema, definitions):
    """What a request needs, and a few of its other fields: with many, nearly every body would be refused at once."""
    fields = {
        name: strategy(each, definitions, name) for name, each in schema["properties"].items() if name not in NAMES
    }
    main = (
        {"messages", "max_tokens", "input", "content"}
        if "input" in fields or "messages" in fields
        else {"prompt", "content"}
    )
    needed = {*schema["required"], *main & set(fields)}
    chosen = st.sets(st.sampled_from(sorted(fields)), max_size=4) if fields else st.just(set())
    return chosen.flatmap(lambda names: st.fixed_dictionaries({name: fields[name] for name in sorted(needed | names)}))


def broken(value, data):
    """The value with one of its parts replaced by any JSON."""
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 3)) == 3:
        return data.draw(JSON)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value = value.copy()
    value[key] = broken(value[key], data)
    return value


@pytest.fixture(scope="module")
def target(tmp_path_factory, agent_file):
    """A server of its own, since models get replaced, whose only registry is itself: there every name is a 404."""
    registry = f"127.0.0.1:{free_port()}"
    with Server(tmp_path_factory.mktemp("fuzz"), OLLAMA_HOST=registry, PANNIER_ALLOWED_REGISTRIES=registry) as server:
        server.add("agent", agent_file, parameters={"num_predict": 12, "num_ctx": 1024})
        yield server


def names_for(path, server):
    bad = st.sampled_from(["", "a//b", "../..", "x" * 400, "é"])
    if path in ("/api/pull", "/api/push", "/ui/offer"):
        return {"model": bad | st.just(f"127.0.0.1:{server.port}/team/absent"), "insecure": st.just(True)}
    if path in ("/api/copy", "/api/create", "/api/delete"):
        made = st.sampled_from(["made", "Made:2", "team/made"]) | bad
        return {"model": made, "destination": made, "source": st.just("agent") | made, "from": st.just("agent")}
    usual = server.model("minilm") if "embed" in path else server.model("reranker") if "rerank" in path else "agent"
    return {"model": st.sampled_from([usual] * 8 + ["agent", "absent", "a//b"])}


def test_every_route_with_a_body_is_fuzzed():
    with_body = {route.path for route in ROUTES if route.methods & {"POST", "DELETE"}}

    assert with_body - {*BODIES, *KEY_BODIES} == {"/api/blobs/{digest}", "/v1/audio/transcriptions"}  # not JSON


def fuzz(examples):
    phases = [Phase.generate]
    chosen = settings(
        max_examples=examples, deadline=None, database=None, suppress_health_check=list(HealthCheck), phases=phases
    )
    return lambda test: seed(SEED)(chosen(given(st.data())(test)))


@pytest.mark.parametrize("path", BODIES)
def test_no_body_causes_a_server_error(target, path):
    schema = msgspec.json.schema(BODIES[path])
    bodies, names = strategy(schema, schema["$defs"]), st.fixed_dictionaries(names_for(path, target))
    slow = path in ("/api/create", "/api/pull", "/api/push", "/ui/plan", "/ui/offer")  # each starts a process
    statuses = set()

    @fuzz(EXAMPLES // 8 if slow else EXAMPLES)
    def check(data):
        body = data.draw(bodies)
        body = broken(body, data) if data.draw(st.integers(0, 3)) == 3 else body
        body = body | data.draw(names) if isinstance(body, dict) else body
        reply = target.http.request("DELETE" if path == "/api/delete" else "POST", path, content=json.dumps(body))
        statuses.add(reply.status_code)
        assert reply.status_code < 500, (body, reply.text, target.log()[-3000:])
        if "chunked" in reply.headers.get("transfer-encoding", ""):
            refused = slow and '"error"' in reply.text and "internal error" not in reply.text
            assert refused or any(ending in reply.text for ending in ENDINGS), (body, reply.text[-500:])

    check()
    assert slow or path == "/api/delete" or 200 in statuses, "no body got past the checks"


@pytest.mark.parametrize("path", KEY_BODIES)
def test_no_key_causes_a_server_error(target, path):
    method, kind = KEY_BODIES[path]
    (schema,) = msgspec.json.schema(kind)["$defs"].values()

    @fuzz(EXAMPLES)
    def check(data):
        body = data.draw(strategy(schema, {}))
        body = broken(body, data) if data.draw(st.booleans()) else body
        body = body | {"admin": False} if isinstance(body, dict) else body  # an admin key would close the server
        reply = target.http.request(method, path.replace("{name:path}", "ann"), content=json.dumps(body))
        assert reply.status_code in (400, 404, 409), (body, reply.text)

    check()


def test_no_path_or_method_causes_a_server_error(target):
    @fuzz(EXAMPLES * 2)
    def check(data):
        route, method = data.draw(st.sampled_from(ROUTES)), data.draw(st.sampled_from(["GET", "HEAD", "POST", "PUT"]))
        value = data.draw(st.binary(max_size=8) | st.just(b"sha256:" + b"0" * 64))
        path = route.path.partition("{")[0] + "".join(f"%{byte:02x}" for byte in value) * ("{" in route.path)
        reply = target.http.request(method, path, content=data.draw(st.binary(max_size=8)))
        assert reply.status_code < 500, (method, path, reply.text)

    check()
