"""Run a model and its optimized form on ONNX Runtime, and compare what they compute."""
