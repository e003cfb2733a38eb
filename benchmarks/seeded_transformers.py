"""Transformers of timm and Hugging Face, with seeded weights that keep every layer's values of order one."""

import copy
import importlib
import io
import warnings
from typing import NamedTuple

import torch
from torch import nn


class Architecture(NamedTuple):
    build: object
    shape: tuple
    """Of one item of the batch: a picture's, or a number of tokens."""
    large_batch: int = 32


class _FirstOutput(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)[0]


def _of_timm(name):
    return lambda: importlib.import_module("timm").create_model(name)


def _of_hugging_face(family, model, options=(), **sizes):
    def build():
        kind = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), model)
        return _FirstOutput(kind(kind.config_class(**sizes), **dict(options)))

    return build


_NO_POOLER = {"add_pooling_layer": False}
_MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
ARCHITECTURES = {
    "clip_vit_b32": Architecture(_of_timm("vit_base_patch32_clip_224"), (3, 224, 224)),
    "dinov2_small": Architecture(_of_timm("vit_small_patch14_dinov2"), (3, 518, 518), 8),
    "minilm": Architecture(_of_hugging_face("bert", "BertModel", _NO_POOLER, **_MINILM), (128,)),
    # Others, to see how far those figures carry.
    "deit_tiny": Architecture(_of_timm("deit_tiny_patch16_224"), (3, 224, 224)),
    "siglip_b16": Architecture(_of_timm("vit_base_patch16_siglip_256"), (3, 256, 256), 16),
    "swin_tiny": Architecture(_of_timm("swin_tiny_patch4_window7_224"), (3, 224, 224)),
    "distilbert": Architecture(_of_hugging_face("distilbert", "DistilBertModel"), (256,), 16),
    "whisper_tiny": Architecture(_of_hugging_face("whisper", "WhisperEncoder"), (80, 3000), 16),
}


def seeded(name):
    torch.manual_seed(0)
    return seed_weights(ARCHITECTURES[name].build().eval())


def seed_weights(net):
    with torch.no_grad():
        for role, weights in net.named_parameters():
            if role.endswith("gamma"):  # a layer's scale, which starts at 1e-5
                weights.uniform_(0.2, 0.6)
            elif weights.ndim == 1:
                weights.add_(torch.randn_like(weights) * 0.1)
            else:
                weights.normal_(0, weights[0].numel() ** -0.5)
    return net


def example(name, batch):
    shape, random = (batch, *ARCHITECTURES[name].shape), torch.Generator().manual_seed(0)
    return (
        torch.randint(1000, 30000, shape, generator=random)
        if len(shape) == 2
        else torch.randn(shape, generator=random)
    )


def exported(net, x, dtype):
    """The bytes of an ONNX model in that type throughout, with the input `input`. It is traced on the GPU."""
    file, given = io.BytesIO(), x.to("cuda", dtype if x.is_floating_point() else x.dtype)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            copy.deepcopy(net).to("cuda", dtype), (given,), file, input_names=["input"], dynamo=False
        )
    return file.getvalue()
