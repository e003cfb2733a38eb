- id: fuse-check
  name: fuse check
  description: Block an ONNX model whose fused nodes will not load, or not run as one kernel, on its target.
  entry: fuse check
  language: python
  files: (?i)\.onnx$
  # One process takes all files, so that they are probed in one batch.
  require_serial: true
