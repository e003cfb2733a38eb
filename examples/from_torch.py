"""From a PyTorch module to a fused model, with no file in between.

python examples/from_torch.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fusion


class Network(nn.Module):
    """A stem with SiLU, and a residual block."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, stride=2, padding=1), nn.BatchNorm2d(16), nn.SiLU())
        self.block = nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.BatchNorm2d(16),
        )

    def forward(self, image):
        features = self.stem(image)
        return torch.relu(self.block(features) + features)


def main(folder):
    torch.manual_seed(0)
    network, image = Network().eval(), torch.randn(2, 3, 32, 32)
    program = torch.onnx.export(
        network, (image,), dynamo=True, dynamic_shapes={"image": {0: "batch"}}, verbose=False
    )

    result = fusion.optimize(program, target="gfx1102")
    for convolution in result.report.fused:
        print(f"{convolution.chain} on {convolution.kernel}")
    folder.mkdir(parents=True, exist_ok=True)
    result.save(folder / "fused.onnx")
    print("result.model is an", type(result.model).__name__)

    # To try it: fuse run fused.onnx --input image=image.npy -o output.npz
    np.save(folder / "image.npy", image.numpy())
    np.save(folder / "expected.npy", network(image).detach().numpy())


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
