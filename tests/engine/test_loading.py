from contextlib import closing

import gguf
import numpy as np
import pytest

from pannier.engine.llama import loading, tensor_files
from pannier.engine.llama.context import Context
from pannier.engine.llama.projector_costs import measure
from pannier.errors import RunnerError
from pannier.planner.plan import ContextShape, Files, Placement
from tests.support import tiny


@pytest.mark.parametrize(
    ("known", "unknown", "what"),
    [
        (b"qwen3moe", b"qwen9moe", "architecture"),
        (b"gpt-2", b"gpt-9", "pre-tokenizer"),
        (b"l_merger", b"l_future", "projector"),
    ],
)
def test_model_that_is_newer_than_the_engine_names_the_update(tmp_path, known, unknown, what):
    paths = tiny.write("qwen3moe", tmp_path), tiny.projector("qwen2vl", tmp_path)
    for path in paths:
        path.write_bytes(path.read_bytes().replace(known, unknown))

    with pytest.raises(RunnerError, match=f"the {what} '.*{unknown.decode()}'; .*`pannier engine install --version"):
        measure(str(paths[1]), loading.load_model(Files(str(paths[0])), Placement(), dry=True))


@pytest.mark.parametrize("run", [([1] * 33, 0, 0, 1), ([1], 0, 2, 1), ([288], 0, 0, 1)], ids=["size", "slot", "token"])
def test_entry_that_a_batch_cannot_take_is_an_error_and_is_not_dropped(tmp_path, run):
    with (
        closing(loading.load_model(Files(str(tiny.write("llama", tmp_path))), Placement())) as model,
        closing(Context(model, ContextShape(256, 2, 32, 4), 1, [], 0)) as context,
        pytest.raises(RunnerError, match="refused entry"),
    ):
        context.logits([run])


@pytest.mark.parametrize("kind", ["F32", "F16", "Q4_0"])
def test_rows_of_a_stored_matrix_are_widened(tmp_path, kind):
    path = tiny.write("llama", tmp_path, tensor_type=kind)
    tensor = next(each for each in gguf.GGUFReader(path).tensors if each.name == "output.weight")

    matrix = tensor_files.Matrix(tensor_files.index(Files(str(path)))["output.weight"], tiny.Spec.width)

    np.testing.assert_array_equal(matrix.rows([7, 0, 7]), gguf.dequantize(tensor.data, tensor.tensor_type)[[7, 0, 7]])
