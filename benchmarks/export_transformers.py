"""Exports Hugging Face's transformers as a user would, with symbolic or fixed sizes.

    python benchmarks/export_transformers.py FOLDER bert:torchscript:14 vit:dynamo:23:fixed ... [--pretrained]

Each `NAME_EXPORTER_OPSET.onnx` gets an `.npz` of inputs. Unless it is `fixed`, other sizes were traced.
Without `--pretrained` its weights are seeded, and unless it is `full` it is narrow and has two layers.
It needs torch, transformers and onnxscript; and timm for the pretrained DETR.
"""

import argparse
import re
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
    """Its `tokens`, `sound`, a `picture` of one size, or a `photograph` of any multiple of `unit`."""
    outputs: str = "last_hidden_state"
    part: str = ""
    unit: int = 8
    """Unless its patches have a size."""


_BERT = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2}
_TEXT, _VISION = _BERT | {"vocab_size": 1000}, _BERT | {"image_size": 32, "patch_size": 8}
_BART = {"d_model": 64} | {
    f"{side}_{size}": value
    for side in ("encoder", "decoder")
    for size, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 96))
}
_RESNET = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32], depths=[1], out_features=["stage1"])
_STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1] * 4, "out_indices": [2, 3, 4]}
_HGNET = transformers.HGNetV2Config(
    stem_channels=[3, 8, 8],
    stage_in_channels=[8, 8, 16, 24],
    stage_mid_channels=[8] * 4,
    stage_out_channels=_STAGES["hidden_sizes"],
    stage_num_blocks=[1] * 4,
    stage_numb_of_layers=[2] * 4,
    use_learnable_affine_block=True,
    **_STAGES,
)
_DECODER = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 48, "num_queries": 10, "num_labels": 8}
_REAL_TIME = _DECODER | {
    "encoder_in_channels": _STAGES["hidden_sizes"][1:],
    "encoder_hidden_dim": 32,
    "encoder_ffn_dim": 48,
    "encoder_attention_heads": 2,
    "decoder_in_channels": [32] * 3,
    "decoder_attention_heads": 2,
}
_WINDOWED_DINO = transformers.RfDetrDinov2Config(**_VISION, out_indices=[1, 2], num_windows=2)
_DETECTIONS = "logits pred_boxes"
ARCHITECTURES = {
    "minilm": Architecture("BertModel", _TEXT, "sentence-transformers/all-MiniLM-L6-v2", "tokens"),
    "bert": Architecture("BertModel", _TEXT, "google-bert/bert-base-uncased", "tokens"),
    "vit": Architecture(
        "ViTForImageClassification", _VISION, "google/vit-base-patch16-224", "picture", "logits"
    ),
    "dinov2": Architecture("Dinov2Model", _VISION, "facebook/dinov2-small", "photograph"),
    "clip_text": Architecture(
        "CLIPTextModel", _TEXT, "openai/clip-vit-base-patch32", "tokens", "last_hidden_state pooler_output"
    ),
    "clip_vision": Architecture("CLIPVisionModel", _VISION, "openai/clip-vit-base-patch32", "picture"),
    "whisper": Architecture(
        "WhisperModel", _BART | {"max_source_positions": 20}, "openai/whisper-tiny", "sound", part="encoder"
    ),
    "detr": Architecture(
        "DetrForObjectDetection",
        _BART | {"backbone_config": _RESNET, "num_queries": 10},
        "facebook/detr-resnet-50",
        "photograph",
        _DETECTIONS,
    ),
    "swin": Architecture(
        "SwinModel",
        {"image_size": 64, "embed_dim": 16, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4},
        "microsoft/swin-tiny-patch4-window7-224",
        "picture",
    ),
    "rt_detr": Architecture(
        "RTDetrForObjectDetection",
        _REAL_TIME | {"backbone_config": transformers.RTDetrResNetConfig(embedding_size=8, **_STAGES)},
        "PekingU/rtdetr_r18vd",
        "photograph",
        _DETECTIONS,
        unit=32,
    ),
    "d_fine": Architecture(
        "DFineForObjectDetection",
        _REAL_TIME | {"backbone_config": _HGNET, "depth_mult": 0.34},
        "ustc-community/dfine-nano-coco",
        "photograph",
        _DETECTIONS,
        unit=32,
    ),
    "rf_detr": Architecture(
        "RfDetrForObjectDetection",
        _DECODER
        | {"backbone_config": _WINDOWED_DINO, "c2f_num_blocks": 1, "group_detr": 1}
        | {"decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 4},
        "Roboflow/rf-detr-base",
        "picture",
        _DETECTIONS,
    ),
}


class _Plain(torch.nn.Module):
    def __init__(self, net, names, outputs):
        super().__init__()
        self.net, self.names, self.outputs = net, names, outputs

    def forward(self, *inputs):
        results = self.net(**dict(zip(self.names, inputs, strict=True)))
        return tuple(results[name] for name in self.outputs)


def build(architecture, is_pretrained, is_full):
    kind = getattr(transformers, architecture.model)
    torch.manual_seed(0)
    if is_pretrained:
        return kind.from_pretrained(architecture.hub).get_submodule(architecture.part).eval()
    config = kind.config_class(**{} if is_full else architecture.small)
    net = seed_weights(kind(config)).get_submodule(architecture.part).eval()
    if is_full:
        damp(net)
    calibrate(net, example(architecture, net.config, 4, 12 if is_full else 4)[0])
    return net


@torch.no_grad()
def damp(net):
    """Or a deep detector is chaotic: one ulp of its input moves PyTorch's own results by over 1e-3."""
    for each in net.modules():
        if hasattr(each, "running_var"):
            each.weight.uniform_(0.3, 0.7)
            each.bias.normal_(0.5, 0.3)
    for role, weights in net.named_parameters():
        if re.search(r"(sampling_offsets|bbox.*layers\.2)\.weight", role):
            weights *= 0.1


def calibrate(net, inputs):
    """Gives each BatchNorm its input's statistics, or the picture fades and a detector picks among ties."""

    def measure(norm, given):
        norm.running_var, norm.running_mean = torch.var_mean(given[0], (0, 2, 3))

    hooks = [
        each.register_forward_pre_hook(measure) for each in net.modules() if hasattr(each, "running_var")
    ]
    with torch.no_grad():
        net(**inputs)
    for hook in hooks:
        hook.remove()


def example(architecture, config, batch, size):
    """Inputs by name, and the names of their symbolic axes."""
    kind = architecture.inputs
    if kind == "tokens":
        mask = torch.ones(batch, 3 * size, dtype=torch.int64)
        mask[-1, -size:] = 0
        ids = torch.randint(100, 1000, mask.shape)
        return {"input_ids": ids, "attention_mask": mask}, {0: "batch", 1: "length"}
    if kind == "sound":
        frames = 2 * config.max_source_positions
        return {"input_features": torch.randn(batch, config.num_mel_bins, frames)}, {0: "batch"}
    if kind == "picture":
        side = getattr(config, "backbone_config", config).image_size
        return {"pixel_values": torch.randn(batch, 3, side, side)}, {0: "batch"}
    unit = getattr(config, "patch_size", architecture.unit)
    pixels = torch.randn(batch, 3, unit * size, unit * (size + 2))
    return {"pixel_values": pixels}, {0: "batch", 2: "height", 3: "width"}


def export(path, architecture, exporter, opset, *, is_fixed, is_full, is_pretrained):
    net = build(architecture, is_pretrained, is_full)
    is_large = is_pretrained and architecture.inputs in ("picture", "sound")
    inputs, _ = example(architecture, net.config, 1 if is_large or is_full else 2, 10 if is_full else 7)
    traced, axes = (inputs, {}) if is_fixed else example(architecture, net.config, 3, 9)
    if exporter == "dynamo":
        sizes = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
        options = {"dynamic_shapes": ((sizes,) * len(traced),), "external_data": False, "verbose": False}
    else:
        options = {"dynamic_axes": dict.fromkeys(traced, axes), "dynamo": False}
    wrapped = _Plain(net, list(traced), architecture.outputs.split()).eval()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            wrapped, tuple(traced.values()), path, input_names=list(traced), opset_version=opset, **options
        )
    np.savez(path.with_suffix(".npz"), **{name: each.numpy() for name, each in inputs.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("exports", nargs="+", metavar="NAME:EXPORTER:OPSET[:fixed][:full]")
    parser.add_argument("--pretrained", action="store_true")
    arguments = parser.parse_args()
    for each in arguments.exports:
        name, exporter, opset, *options = each.split(":")
        path = arguments.folder / f"{each.replace(':', '_')}.onnx"
        how = {f"is_{each}": each in options for each in ("fixed", "full")}
        export(path, ARCHITECTURES[name], exporter, int(opset), is_pretrained=arguments.pretrained, **how)


if __name__ == "__main__":
    main()
