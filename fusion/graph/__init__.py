"""Reading and editing an onnx-ir graph. These are helpers, and no passes."""
