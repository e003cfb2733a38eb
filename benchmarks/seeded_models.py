"""torchvision's and timm's architectures, with seeded weights that keep every layer's values of order one."""

import io
import warnings

import timm
import torch
import torchvision
from torch import nn

SIZE = 224


def seeded(name):
    torch.manual_seed(0)
    is_torchvisions = name in torchvision.models.list_models()
    net = (torchvision.models.get_model(name) if is_torchvisions else timm.create_model(name)).eval()
    norms = [module for module in net.modules() if isinstance(module, nn.BatchNorm2d)]
    with torch.no_grad():
        for module in net.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                module.weight.normal_(0, module.weight[0].numel() ** -0.5)
                if module.bias is not None:
                    module.bias.normal_(0, 0.1)
        for norm in norms:
            norm.weight.uniform_(0.4, 0.9)
            norm.bias.normal_(0.1, 0.2)
            norm.momentum = 1.0
            norm.train()
        net(torch.randn(4, 3, SIZE, SIZE))  # sets the running statistics to those of real activations
        for norm in norms:
            norm.running_var.add_(1e-3)
    return net.eval()


def exported(net, batch):
    """The bytes of an fp32 ONNX model, with the input `input`."""
    file = io.BytesIO()
    # The tracing exporter is deprecated, and ten times quicker.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            net, (torch.zeros(batch, 3, SIZE, SIZE),), file, input_names=["input"], dynamo=False
        )
    return file.getvalue()
