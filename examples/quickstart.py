"""Builds a small residual block, fuses it for a Radeon RX 7600, and runs it on the emulator of that chip.

It needs no GPU and no ROCm. The files stay in build/quickstart, for you to try other commands on.
"""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

BLOCK = """
<ir_version: 8, opset_import: ["": 17]>
block (float[batch, 16, height, width] image) => (float[batch, 16, height, width] features) {
    first = Conv<pads = [1, 1, 1, 1]>(image, w1)
    normalized = BatchNormalization(first, scale, shift, mean, variance)
    gate = Sigmoid(normalized)
    silu = Mul(normalized, gate)
    second = Conv<pads = [1, 1, 1, 1]>(silu, w2, bias)
    sum = Add(second, image)
    features = Relu(sum)
}
"""


def fuse(command, folder):
    print(f"\n$ fuse {command}", flush=True)
    subprocess.run(
        [sys.executable, Path(__file__).resolve().parents[1] / "cli.py", *shlex.split(command)],
        cwd=folder,
        check=True,
    )


def main():
    folder = Path("build/quickstart")
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(BLOCK)
    weights = {name: random.normal(0, 0.1, (16, 16, 3, 3)) for name in ("w1", "w2")}
    weights |= {name: random.uniform(0.5, 1.5, 16) for name in ("scale", "shift", "mean", "variance", "bias")}
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    onnx.save(model, folder / "block.onnx")
    np.save(folder / "image.npy", random.standard_normal((1, 16, 24, 32), np.float32))

    fuse("block.onnx -o fused.onnx --target gfx1102 --fp16 --verify --explain", folder)
    fuse("run fused.onnx --input image=image.npy -o features.npz --device emulator:gfx1102", folder)


if __name__ == "__main__":
    main()
