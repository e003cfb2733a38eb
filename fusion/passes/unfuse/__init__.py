"""Turning fused nodes, ours and ONNX Runtime's, back into standard operators. `rewrite` is the pass."""
