"""What the public functions return, as plain values that need neither onnx nor numpy."""
