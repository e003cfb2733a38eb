"""Files that people take for ONNX models, told by their first bytes."""

import re

from fusion.files.wire import Buffer

LFS_POINTER = b"version https://git-lfs"
_EXPORT = "export it with torch.onnx.export"
_SIGNATURES = {
    rb"\Z": "the file is empty",
    LFS_POINTER: "a Git LFS pointer, not the model; fetch it with `git lfs pull`",
    rb"PK\x03\x04.*/(data\.pkl|byteorder|version)": f"a PyTorch checkpoint, not ONNX; {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a pickle, such as a PyTorch checkpoint, not ONNX; {_EXPORT}",
    rb"PK\x03\x04": "a zip archive, not ONNX; unpack it first",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "a compressed file, not ONNX; unpack it first",
    rb"...\0ORTM": "an ONNX Runtime .ort file, not ONNX; use the .onnx file that it was made from",
    rb"...\0TFL3": "a TensorFlow Lite model, not ONNX",
    rb"\x89HDF": "an HDF5 file, such as a Keras model, not ONNX",
    rb"GGUF": "a GGUF model, not ONNX",
    rb"\x93NUMPY": "a NumPy array, not an ONNX model",
    rb"....\0\0\0\0\{\"": f"a safetensors file, which holds weights and no graph; {_EXPORT}",
    rb"(?i:\s*<(!doctype|html|\?xml))": "a web page, not ONNX; the download probably failed",
    rb"(\xef\xbb\xbf)?[\t\n\r -~]{16,}\Z": "a text file, not a binary ONNX model",
}


def identify(buffer: Buffer) -> str | None:
    """What a file that did not load as ONNX is instead, if we can tell."""
    head = buffer[:512]
    return next((what for pattern, what in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL)), None)
