"""A projector under each of the limits on an image's tokens that a plan may choose."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from pannier.engine.ipc.work import Image
from pannier.engine.llama import loading, projector_costs
from pannier.engine.llama.encoder import Encoder
from pannier.engine.schedule.cells import is_media
from pannier.errors import RunnerError
from pannier.planner.plan import Files, Placement
from tests.support import projectors, tiny


def test_lower_limit_takes_less_memory_and_its_cells_never_pass_for_those_of_another(tmp_path):
    files = Files(str(tiny.write("llama", tmp_path, layers=1)), str(projectors.gemma4(tmp_path)))
    image = Image(b"photo", 2000, 1500, b"")
    with closing(loading.load_model(files, Placement(), dry=True)) as model:
        costs = projector_costs.measure(files.projector, model)
        loads = (SimpleNamespace(files=files, placement=Placement(image_max_tokens=n), threads=1) for n in (1120, 560))
        full, lower = (Encoder(model, load, lambda _: None) for load in loads)
        many, few = (list(filter(is_media, each.cells(image))) for each in (full, lower))

    assert list(costs.lower_limits) == [280, 560] and costs.size_at(280) < costs.size_at(560) < costs.size
    assert 500 < len(few) <= 560 < 1000 < len(many) <= 1120 and not set(many) & set(few)
    full.check_made_here(many, [image])
    with pytest.raises(RunnerError, match="at most 560 tokens; send the request again"):
        lower.check_made_here(many, [image])
