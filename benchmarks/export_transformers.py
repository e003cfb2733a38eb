"""Exports Hugging Face's transformers as a user would, with a symbolic batch and length.

    python benchmarks/export_transformers.py FOLDER bert:torchscript:14 vit:dynamo:23 ... [--pretrained]

Each `NAME_EXPORTER_OPSET.onnx` gets an `.npz` of inputs, whose sizes are not those that were traced.
Without `--pretrained` a model is narrow, has two layers, and its weights are seeded.
It needs torch, transformers and onnxscript; and timm for the pretrained DETR.
"""

import argparse
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from seeded_transformers import seed_weights


class Architecture(NamedTuple):
    model: str
    small: dict
    hub: str
    inputs: str
    """Its `tokens`, `sound`, a `picture` of one size, or a `photograph` of any."""
    output: str = "last_hidden_state"
    part: str = ""


_BERT = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2}
_TEXT, _VISION = _BERT | {"vocab_size": 1000}, _BERT | {"image_size": 32, "patch_size": 8}
_BART = {"d_model": 64} | {
    f"{side}_{size}": value
    for side in ("encoder", "decoder")
    for size, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 96))
}
_RESNET = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32], depths=[1], out_features=["stage1"])
ARCHITECTURES = {
    "minilm": Architecture("BertModel", _TEXT, "sentence-transformers/all-MiniLM-L6-v2", "tokens"),
    "bert": Architecture("BertModel", _TEXT, "google-bert/bert-base-uncased", "tokens"),
    "vit": Architecture(
        "ViTForImageClassification", _VISION, "google/vit-base-patch16-224", "picture", "logits"
    ),
    "dinov2": Architecture("Dinov2Model", _VISION, "facebook/dinov2-small", "photograph"),
    "clip_text": Architecture("CLIPTextModel", _TEXT, "openai/clip-vit-base-patch32", "tokens"),
    "clip_vision": Architecture("CLIPVisionModel", _VISION, "openai/clip-vit-base-patch32", "picture"),
    "whisper": Architecture(
        "WhisperModel", _BART | {"max_source_positions": 20}, "openai/whisper-tiny", "sound", part="encoder"
    ),
    "detr": Architecture(
        "DetrForObjectDetection",
        _BART | {"backbone_config": _RESNET, "num_queries": 10},
        "facebook/detr-resnet-50",
        "photograph",
        "logits",
    ),
}


class _OneOutput(torch.nn.Module):
    def __init__(self, net, names, output):
        super().__init__()
        self.net, self.names, self.output = net, names, output

    def forward(self, *inputs):
        return self.net(**dict(zip(self.names, inputs, strict=True)))[self.output]


def build(architecture, is_pretrained):
    kind = getattr(transformers, architecture.model)
    torch.manual_seed(0)
    if is_pretrained:
        net = kind.from_pretrained(architecture.hub)
    else:
        net = seed_weights(kind(kind.config_class(**architecture.small)))
    return net.get_submodule(architecture.part).eval()


def example(kind, config, batch, size):
    """Inputs by name, and the names of their symbolic axes."""
    if kind == "tokens":
        mask = torch.ones(batch, 3 * size, dtype=torch.int64)
        mask[-1, -size:] = 0
        ids = torch.randint(100, 1000, mask.shape)
        return {"input_ids": ids, "attention_mask": mask}, {0: "batch", 1: "length"}
    if kind == "sound":
        frames = 2 * config.max_source_positions
        return {"input_features": torch.randn(batch, config.num_mel_bins, frames)}, {0: "batch"}
    if kind == "picture":
        return {"pixel_values": torch.randn(batch, 3, config.image_size, config.image_size)}, {0: "batch"}
    unit = getattr(config, "patch_size", 8)
    pixels = torch.randn(batch, 3, unit * size, unit * (size + 2))
    return {"pixel_values": pixels}, {0: "batch", 2: "height", 3: "width"}


def export(path, architecture, exporter, opset, is_pretrained):
    net = build(architecture, is_pretrained)
    traced, axes = example(architecture.inputs, net.config, 3, 9)
    if exporter == "dynamo":
        sizes = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
        options = {"dynamic_shapes": ((sizes,) * len(traced),), "external_data": False, "verbose": False}
    else:
        options = {"dynamic_axes": dict.fromkeys(traced, axes), "dynamo": False}
    wrapped = _OneOutput(net, list(traced), architecture.output).eval()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            wrapped, tuple(traced.values()), path, input_names=list(traced), opset_version=opset, **options
        )
    is_large = is_pretrained and architecture.inputs in ("picture", "sound")
    inputs, _ = example(architecture.inputs, net.config, 1 if is_large else 2, 7)
    np.savez(path.with_suffix(".npz"), **{name: each.numpy() for name, each in inputs.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("exports", nargs="+", metavar="NAME:EXPORTER:OPSET")
    parser.add_argument("--pretrained", action="store_true")
    arguments = parser.parse_args()
    for name, exporter, opset in (each.split(":") for each in arguments.exports):
        path = arguments.folder / f"{name}_{exporter}_{opset}.onnx"
        export(path, ARCHITECTURES[name], exporter, int(opset), arguments.pretrained)


if __name__ == "__main__":
    main()
