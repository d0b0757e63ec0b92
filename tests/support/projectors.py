"""Random projectors for the tiny models, of the kinds that hear or that take images of any size. And audio for them."""

import io

import numpy as np
import soundfile

from tests.support import tiny

WIDTH, TEXT_WIDTH, RATE = 64, tiny.Spec.width, 16_000
_LAYER = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"), (WIDTH, WIDTH))
_LAYER |= {"ln1": (WIDTH,), "ln2": (WIDTH,)}


def gemma4(folder, text_width=TEXT_WIDTH, gain=1):
    """It sees up to 1,120 tokens of 48 x 48 pixels, in one batch, and hears 25 tokens a second. It has no layers."""
    draw = tiny.Draw(3)
    tensors = {
        "v.patch_embd.weight": draw.values(WIDTH, 3, 16, 16, deviation=0.05),
        "v.position_embd.weight": draw.values(2, 4096, WIDTH),
        "mm.input_projection.weight": draw.matrix(text_width, WIDTH),
        "mm.a.input_projection.weight": draw.matrix(text_width, 640) * gain,
    }
    keys = _vision("gemma4v") | _tower("audio", "gemma4ua", num_mel_bins=128)
    return tiny.save(folder / "gemma4-projector.gguf", "clip", keys, tensors)


def pixtral(folder):
    """It sees up to 1,024 tokens of 16 x 16 pixels, with one more between rows."""
    draw = tiny.Draw(4)
    tensors = {
        "v.patch_embd.weight": draw.values(WIDTH, 3, 16, 16, deviation=0.05),
        "v.token_embd.img_break": draw.values(TEXT_WIDTH),
        "mm.1.weight": draw.matrix(TEXT_WIDTH, WIDTH),
        "mm.2.weight": draw.matrix(TEXT_WIDTH, TEXT_WIDTH),
        **{f"v.blk.0.{name}.weight": draw.matrix(*shape) for name, shape in _LAYER.items()},
    }
    return tiny.save(folder / "pixtral-projector.gguf", "clip", _vision("pixtral", block_count=1), tensors)


def qwen25vl(folder):
    """It sees up to 4,096 tokens of 32 x 32 pixels. Its attention has a mask with a value for each pair of patches."""
    draw, merged = tiny.Draw(6), 4 * WIDTH
    shapes = {f"v.blk.{block}.{name}": shape for block in (0, 1) for name, shape in _LAYER.items()}
    shapes |= {"v.post_ln": (WIDTH,), "mm.0": (merged, merged), "mm.2": (TEXT_WIDTH, merged)}
    tensors = {f"{name}.weight": draw.matrix(*shape) for name, shape in shapes.items()}
    tensors |= {f"{name}.bias": draw.values(shape[0], deviation=0.1) for name, shape in shapes.items()}
    tensors |= {f"v.patch_embd.weight{frame}": draw.values(WIDTH, 3, 16, 16, deviation=0.05) for frame in ("", ".1")}
    keys = _vision("qwen2.5vl_merger", block_count=2, n_wa_pattern=2, window_size=128)
    return tiny.save(folder / "qwen25vl-projector.gguf", "clip", keys, tensors)


def whisper(folder):
    """Qwen2-Audio's: it only hears, through a spectrogram, and gives 750 tokens for any 30 seconds or part of them."""
    draw, mels = tiny.Draw(5), 80
    shapes = {f"a.blk.0.{name}": shape for name, shape in _LAYER.items()}
    shapes |= {"a.post_ln": (WIDTH,), "mm.a.fc": (TEXT_WIDTH, WIDTH)}
    tensors = {f"{name}.weight": draw.matrix(*shape, gain=2) for name, shape in shapes.items()}
    tensors |= {f"{name}.bias": draw.values(shape[0], deviation=0.1) for name, shape in shapes.items()}
    del tensors["a.blk.0.attn_k.bias"]
    for index, channels in (1, mels), (2, WIDTH):
        tensors[f"a.conv1d.{index}.weight"] = draw.values(WIDTH, channels, 3, deviation=0.2)
        tensors[f"a.conv1d.{index}.bias"] = draw.values(WIDTH, 1, deviation=0.1)
    tensors["a.position_embd.weight"] = draw.values(1500, WIDTH, deviation=0.1)
    keys = _tower("audio", "qwen2a", num_mel_bins=mels, block_count=1)
    return tiny.save(folder / "whisper-projector.gguf", "clip", keys, tensors)


def sweep(seconds, start_hz=200, rate=RATE):
    """A rising tone, so that no two moments sound the same."""
    times = np.arange(int(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * (start_hz + 20 * times) * times)).astype(np.float32)


def audio_file(samples, format="WAV", subtype="FLOAT", rate=RATE):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


def _vision(kind, **more):
    return _tower("vision", kind, image_size=224, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3, **more)


def _tower(sense, kind, **more):
    keys = {
        "projector_type": kind,
        "block_count": 0,
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "projection_dim": TEXT_WIDTH,
        "attention.head_count": 1,
        "attention.layer_norm_epsilon": 1e-6,
        **more,
    }
    named = {f"clip.{sense}.{key}": value for key, value in keys.items()}
    return {"general.type": "mmproj", f"clip.has_{sense}_encoder": True, **named}
