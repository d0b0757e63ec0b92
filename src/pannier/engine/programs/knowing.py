"""The child that says whether llama.cpp knows a name. It offers no list, so it is shown a file with little else."""

import tempfile
from pathlib import Path

import gguf
import msgspec

from pannier import child
from pannier.engine.llama import loading, projector_costs
from pannier.errors import RunnerError
from pannier.planner.plan import Files, Placement

_SIZES = ("context_length", "embedding_length", "block_count", "feed_forward_length", "attention.head_count")


def knows(kind: str, name: str) -> bool:
    """The load always fails, since there are no tensors. What counts is whether it fails at the name."""
    with tempfile.TemporaryDirectory(prefix="pannier-", ignore_cleanup_errors=True) as folder:
        path = str(Path(folder, "empty.gguf"))
        writer = gguf.GGUFWriter(path, {"architecture": name, "projector": "clip"}.get(kind, "llama"))
        if kind == "projector":
            writer.add_clip_has_vision_encoder(True)
            writer.add_clip_projector_type(name)
        elif kind != "architecture":  # the vocabulary is read after the sizes
            for key in _SIZES:
                writer.add_uint32(f"llama.{key}", 1)
            writer.add_layer_norm_rms_eps(1e-5)
            writer.add_tokenizer_model(name if kind == "tokenizer" else "gpt2")
            writer.add_tokenizer_pre(name if kind == "pre-tokenizer" else "default")
            writer.add_token_merges(["a b"])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        try:
            if kind == "projector":
                projector_costs.try_to_open(path)
            else:
                loading.load_model(Files(path), Placement(), dry=True).close()
        except RunnerError as error:
            return f"does not know the {kind}" not in str(error) and f"unknown {kind}" not in str(error)
    return True


if __name__ == "__main__":
    child.serve(lambda line: knows(*msgspec.json.decode(line, type=tuple[str, str])))
