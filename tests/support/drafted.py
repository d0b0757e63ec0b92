"""Generated models with drafts, and the real loop on a made-up clock, so that the same drafts pay on any machine."""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import gguf
import numpy as np

from pannier.engine.generate import generator
from pannier.engine.generate.inputs import Inputs
from pannier.engine.generate.speculation import draft_model
from pannier.engine.ipc import protocol
from pannier.engine.ipc.work import Job, Prompt, Sampling
from pannier.engine.llama import loading
from pannier.engine.llama.context import Context
from pannier.engine.llama.draft_context import DraftContext
from pannier.engine.llama.vocabulary import Vocabulary
from pannier.planner.plan import ContextShape, Draft, DraftSource, Files, Placement
from tests.support import tiny

SHAPE = ContextShape(2048, 4, 128, 32, rollback_tokens=3)


def read(path):
    """The architecture, metadata and tensors of a generated model, as `tiny.save` takes them."""
    reader = gguf.GGUFReader(path)
    metadata = {
        key: field.contents() for key, field in reader.fields.items() if not key.startswith(("GGUF", "general"))
    }
    return (
        reader.fields["general.architecture"].contents(),
        metadata,
        {t.name: np.array(t.data) for t in reader.tensors},
    )


def with_head(folder, *, head_only=False):
    """A qwen35 with an MTP head. Its layers are damped, so that a head that goes by the last token is often right."""
    arch, metadata, tensors = read(tiny.write("qwen35", folder))
    tensors |= {name.replace("blk.3.", "blk.4."): data for name, data in tensors.items() if name.startswith("blk.3.")}
    tensors = _damped(tensors)
    width = tiny.Spec.width
    mixer = np.eye(width, 2 * width, dtype=np.float32) + np.eye(width, 2 * width, width, np.float32) / 20
    tensors["blk.4.nextn.eh_proj.weight"] = mixer
    tensors |= {f"blk.4.nextn.{name}.weight": np.ones(width, np.float32) for name in ("enorm", "hnorm")}
    if head_only:
        tensors = {name: data for name, data in tensors.items() if name.startswith("blk.4.") or "blk." not in name}
    metadata |= {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    return tiny.save(folder / f"with-head-{head_only}.gguf", arch, metadata, tensors)


def with_assistant(folder):
    """A gemma4, and the assistant that shares its KV cache. That passes the last token's embedding through."""
    _, metadata, tensors = read(tiny.write("gemma3", folder))
    width, head, draw = tiny.Spec.width, tiny.HEAD, tiny.Draw(1)
    keys = {key.removeprefix("gemma3."): metadata.pop(key) for key in list(metadata) if key.startswith("gemma3.")}
    keys |= {
        "attention.key_length_swa": head,
        "attention.value_length_swa": head,
        "embedding_length_per_layer_input": 0,
    }
    tensors = {name: data / 10 if ".post_" in name else data for name, data in tensors.items()}
    tensors["rope_freqs.weight"] = np.ones(head // 2, np.float32)
    pattern = "attention.sliding_window_pattern"

    def save(arch, own_keys, own_tensors):
        keyed = {f"{arch}.{key}": value for key, value in (keys | own_keys).items()}
        return tiny.save(folder / f"{arch}.gguf", arch, metadata | keyed, own_tensors)

    # Twice as wide: the second half carries the hidden state.
    wide = {"token_embd.weight": np.pad(tensors["output.weight"], ((0, 0), (0, width)))}
    wide |= {"output_norm.weight": np.ones(2 * width, np.float32), "rope_freqs.weight": tensors["rope_freqs.weight"]}
    wide["nextn.pre_projection.weight"] = np.eye(2 * width, dtype=np.float32)
    wide["nextn.post_projection.weight"] = np.eye(width, 2 * width, dtype=np.float32)
    for layer in "blk.0", "blk.1":
        shapes = {"attn_q": (width, 2 * width), "attn_output": (2 * width, width), "ffn_down": (2 * width, 64)}
        shapes |= dict.fromkeys(["ffn_gate", "ffn_up"], (64, 2 * width))
        wide |= {f"{layer}.{name}.weight": draw.matrix(*shape) for name, shape in shapes.items()}
        norms = "attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm"
        wide |= {f"{layer}.{name}.weight": np.full(2 * width, 0.05, np.float32) for name in norms}
        wide[f"{layer}.attn_q_norm.weight"] = np.ones(head, np.float32)
        wide[f"{layer}.layer_output_scale.weight"] = np.ones(1, np.float32)
    sizes = {"embedding_length": 2 * width, "embedding_length_out": width, "feed_forward_length": 64}
    assistant = {**sizes, "block_count": 2, "nextn_predict_layers": 2, pattern: [True, False]}
    return save("gemma4", {pattern: [True, False] * 2}, tensors), save("gemma4-assistant", assistant, wide)


def _damped(tensors):
    outputs = "attn_output.weight", "ffn_down.weight", "ssm_out.weight"
    return {name: data * 0.1 if name.endswith(outputs) else data for name, data in tensors.items()}


def flat_then_steep(tokens):
    return 0.033 * -(-tokens // 4) + 0.0005 * tokens


class Loop(ExitStack):
    """A model, perhaps with a draft, in this process. Use it in a `with` block."""

    def __init__(self, path, draft=None, kind="model", *, shape=SHAPE, placement=None, speculate=True, **options):
        super().__init__()
        self.now, self.step_s, self.draft_s = 0.0, flat_then_steep, lambda tokens: 0.003 + 0.0006 * tokens
        self.passes = 0
        clock = SimpleNamespace(perf_counter=lambda: self.now, monotonic=lambda: self.now)
        self.enter_context(mock.patch.object(generator, "time", clock))
        self.enter_context(mock.patch.object(draft_model, "perf_counter", lambda: self.now))
        self.enter_context(mock.patch.object(Context, "process", self._clocked(Context.process)))
        source = DraftSource("draft", kind, draft and Files(str(draft))) if draft or kind == "own head" else None
        files = Files(str(path), draft=source)
        model = loading.load_model(files, placement or Placement(), with_head=kind == "own head")
        self.callback(model.close)
        self.context = Context(model, shape, options.pop("threads", 1), [], 64 << 20)
        self.callback(self.context.close)
        planned = Draft("draft", kind, Placement(), ContextShape(4096, shape.slots, 128, shape.slots))
        load = protocol.Load(files, model.placement, shape, {}, 1, None, False, speculate, [], 0, **options)
        draft = DraftContext(planned, files, self.context) if source else None
        self.generator = generator.Generator(self.context, None, self, load, draft)
        self.callback(lambda: self.generator.draft and self.generator.draft.free())
        self.vocabulary = Vocabulary(model)
        self._inputs, self.outputs = Inputs(self.vocabulary, None), []

    def _clocked(self, process):
        def clocked(context, runs, *arguments):
            is_draft = context is not self.context
            self.passes += is_draft
            self.now += (self.draft_s if is_draft else self.step_s)(sum(len(run[0]) for run in runs))
            process(context, runs, *arguments)

        return clocked

    def send(self, message):
        for request_id, output in getattr(message, "outputs", []):
            self.outputs[request_id].append(output)

    def ask(self, text, length=60, *, context=2048, sampling=None, **options):
        number = len(self.outputs)
        self.outputs.append([])
        job = Job(
            Prompt(self.vocabulary.tokenize(text)), Sampling(number, **sampling or {}), context, length, **options
        )
        self.generator.submit(self._inputs.decoding(protocol.Generate(number, job, [])))

    def finish(self):
        """The text of every answer so far."""
        while not all(outputs and outputs[-1].ending for outputs in self.outputs):
            assert self.generator.step()
        return [b"".join(token.piece for output in outputs for token in output.tokens) for outputs in self.outputs]

    def total(self, name):
        return sum(getattr(output, name) for outputs in self.outputs for output in outputs)
