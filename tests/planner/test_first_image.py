"""A projector's graph is placed like any layer, so the first large image finds its memory waiting."""

import base64
import io
import json

import pytest
from PIL import Image

from pannier.planner.plan import MIB
from tests.support import tiny
from tests.support.command import pannier
from tests.support.server import Server
from tests.support.workers import Worker


@pytest.mark.parametrize(("architecture", "large_mib"), [("gemma3", 64), ("qwen2vl", 82)])
def test_first_1080p_image_is_answered_on_two_unequal_devices_that_are_nearly_full(tmp_path, architecture, large_mib):
    weights = tiny.write(architecture, tmp_path, layers=6, width=256, feed_forward=1024)
    projector = tiny.projector(architecture, tmp_path, text_width=256, image_size=896, layers=1, most_tokens=2116)
    Image.linear_gradient("L").resize((1920, 1080)).save(picture := io.BytesIO(), "PNG")
    message = {"role": "user", "content": "What is this?", "images": [base64.b64encode(picture.getvalue()).decode()]}

    with (
        Worker("26MiB") as small,
        Worker(large_mib * MIB) as large,
        Server(tmp_path, PANNIER_WORKERS=f"{small.address},{large.address}") as server,
    ):
        request = {"model": server.add("seer", weights, projector), "messages": [message], "stream": False}
        reply = server.http.post("/api/chat", json=request | {"options": {"num_predict": 4}}).json()
        (loaded,) = server.http.get("/api/ps").json()["models"]
        log = server.log()
        asked = json.loads(pannier(server.env, "plan", "seer", "--devices", "8GiB", "--json").stdout)

    on_small, on_large, on_host = loaded["plan"]["devices"]
    assert reply["eval_count"] == 4 and reply["prompt_eval_count"] > 256
    assert (on_host["projector"], on_host["layers"]) == (0, 0)
    left = on_small["capacity"] - sum(on_small[part] for part in ("weights", "cache", "compute", "projector"))
    assert 0 <= left < on_small["projector"] + on_large["projector"] == asked["devices"][0]["projector"]
    assert log.count("Loaded seer") == 1 and "WARNING" not in log, log
