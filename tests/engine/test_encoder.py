"""A projector under each of the limits on an image's tokens that a plan may choose."""

import re
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from pannier.child import Child
from pannier.engine.ipc.dry_runs import AskTraits
from pannier.engine.ipc.work import Image
from pannier.engine.llama import loading, projector_costs
from pannier.engine.llama.encoder import Encoder
from pannier.engine.schedule.cells import is_media
from pannier.errors import RunnerError
from pannier.planner.costs import Traits
from pannier.planner.plan import MIB, Files, Placement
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


def test_projector_with_a_huge_mask_is_measured_without_making_the_mask(tmp_path):
    """Really encoding 4,096 tokens takes 2,277 MiB: a graph of 588 MiB, and 1,511 MiB to fill its mask."""
    files = Files(str(tiny.write("qwen2vl", tmp_path, layers=1)), str(projectors.qwen25vl(tmp_path)))

    with closing(Child("pannier.engine.programs.dry_run")) as child:
        costs = msgspec.json.decode(child.ask((files, AskTraits()), 120), type=Traits).projector
        status = Path(f"/proc/{child.process.pid}/status")
        peak_kib = int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) if status.exists() else 0

    assert 588 < costs.size / MIB < 750 and 1511 < costs.scratch[4096] / MIB < 2000
    assert peak_kib < 512 * 1024
