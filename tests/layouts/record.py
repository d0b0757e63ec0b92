"""Record what transformers computes for each checkpoint. Needs torch, transformers and gguf, which tests do not.

python -m tests.layouts.record [name ...]
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.layouts import checkpoints
from tests.layouts.configs import CONFIGS, IDS, PICTURES

KEPT_LOGITS = 64


def record(name, folder):
    config = CONFIGS[name]
    if name == "gemma3n":  # Ollama converts the language model alone
        config = config["text_config"] | {"architectures": ["Gemma3nForCausalLM"], "model_type": "gemma3n_text"}
    (folder / "config.json").write_text(json.dumps(config))
    model_class = getattr(transformers, config["architectures"][0])
    model_class(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder / "blank")
    with safe_open(folder / "blank" / "model.safetensors", "np") as blank:
        shapes = dict(published(name, {key: blank.get_slice(key).get_shape() for key in sorted(blank.keys())}))
    tensors = unpacked(name, shapes)
    if name == "gemma3n":
        tensors = {key.replace("language_model.", ""): tensor for key, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    model, report = model_class.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    inputs = {"text": {"input_ids": torch.tensor([checkpoints.PROMPT])}}
    if name in PICTURES:
        inputs["image"] = with_image(name)
    if config.get("audio_config"):
        inputs["audio"] = with_sound()
    with torch.no_grad():
        if name == "embeddinggemma":
            pooled = model.model(**inputs["text"]).last_hidden_state[0].mean(0).numpy()
            first, second = checkpoints.dense_layers().values()
            rows = {"embedding": second @ first @ pooled}
        else:
            rows = {kind: model(**given).logits[0, -1] for kind, given in inputs.items()}
    result = {kind: [round(value, 3) for value in row[:KEPT_LOGITS].tolist()] for kind, row in rows.items()}
    result |= {"transformers": transformers.__version__, "shapes": shapes}
    (checkpoints.RECORDED / f"{name}.json").write_text(json.dumps(result, separators=(",", ":")) + "\n")


def published(name, shapes):
    """Names and shapes as the published checkpoints have them, where transformers now saves them otherwise."""
    for key, shape in shapes.items():
        if name == "gptoss" and key.endswith(("gate_up_proj", "down_proj")):
            experts, columns, rows = shape
            yield f"{key}_blocks", [experts, rows, columns // 32, 16]
            yield f"{key}_scales", [experts, rows, columns // 32]
        elif name == "qwen3vlmoe" and ".experts." in key:
            yield key, [shape[0], shape[2], shape[1]]
        elif name == "qwen35moe" and ".experts." in key:
            stem, experts = key.partition(".experts.")[0], CONFIGS[name]["text_config"]["num_experts"]
            if key.endswith("down_proj.weight"):
                yield f"{stem}.experts.down_proj", [experts, *shape]
                yield f"{stem}.experts.gate_up_proj", [experts, 2 * shape[1], shape[0]]
        elif name == "gemma3n":
            key = key.replace("model.", "model.language_model.", 1)
            yield key, shape
            if ".0.self_attn.k_" in key or ".0.self_attn.v_" in key:  # unused in the layers that share a cache
                yield from ((key.replace(".0.", f".{layer}."), shape) for layer in range(20, 25))
        else:
            yield key.replace("vision_tower.", "vision_tower.vision_model.") if name == "gemma3" else key, shape
    if name == "qwen35":  # part of the head for speculation, which transformers ignores
        yield from {"mtp.fc.weight": [128, 256], "mtp.layers.0.input_layernorm.weight": [128]}.items()


def unpacked(name, shapes):
    tensors = {key: torch.from_numpy(values) for key, values in checkpoints.tensors(name, shapes).items()}
    for key in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
        parts = tensors.pop(f"{key}_blocks"), tensors.pop(f"{key}_scales")
        tensors[key] = convert_moe_packed_tensors(*parts, dtype=torch.float32).contiguous()
    return tensors


def with_image(name):
    rows, columns, scale = PICTURES[name]
    pixels = (checkpoints.picture(name) / 255 - np.array(scale["image_mean"])) / np.array(scale["image_std"])
    pixels = torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)
    patch = CONFIGS[name]["vision_config"]["patch_size"]
    down, across = rows // patch // 2, columns // patch // 2
    inputs = {"pixel_values": pixels[None]}
    if name == "gemma3":
        tokens, types = ["<start_of_image>", *["<image>"] * 4, "<end_of_image>"], "token_type_ids"
    elif name == "llama4":
        tokens, types = ["<|image_start|>", *["<image>"] * down * across, "<|image_end|>"], None
    elif name.startswith("gemma4"):
        down, across = rows // patch, columns // patch
        tokens, types = ["<|image>", *["<image>"] * (down * across // 9), "<image|>"], "mm_token_type_ids"
        patches = pixels.reshape(3, down, patch, across, patch).permute(1, 3, 2, 4, 0)
        inputs["pixel_values"] = patches.reshape(1, down * across, -1)
        inputs["image_position_ids"] = torch.tensor([[[x, y] for y in range(down) for x in range(across)]])
    elif "stral" in name:
        tokens, types = [*((["<image>"] * across + ["[IMG_BREAK]"]) * down)[:-1], "[IMG_END]"], None
        inputs["image_sizes"] = torch.tensor([[rows, columns]])
    else:
        tokens, types = ["<|vision_start|>", *["<image>"] * down * across, "<|vision_end|>"], "mm_token_type_ids"
        frames = pixels.expand(2, -1, -1, -1).reshape(2, 3, down, 2, patch, across, 2, patch)
        inputs["pixel_values"] = frames.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(down * across * 4, -1)
        inputs["image_grid_thw"] = torch.tensor([[1, down * 2, across * 2]])
    inputs["input_ids"] = amid_text(tokens)
    if types:
        inputs[types] = (inputs["input_ids"] == IDS["<image>"]).int()
    return inputs


def with_sound():
    features = transformers.Gemma4AudioFeatureExtractor()([checkpoints.sound()], return_tensors="pt")
    count = -(-int(features["input_features_mask"].sum()) // 4)
    return {**features, "input_ids": amid_text(["<|audio>", *["<audio>"] * count, "<audio|>"])}


def amid_text(tokens):
    ids = [*checkpoints.BEFORE_IMAGE.encode(), *map(IDS.get, tokens), *checkpoints.AFTER_IMAGE.encode()]
    return torch.tensor([ids])


if __name__ == "__main__":
    checkpoints.RECORDED.mkdir(exist_ok=True)
    for each in sys.argv[1:] or CONFIGS:
        with tempfile.TemporaryDirectory() as scratch:
            record(each, Path(scratch))
