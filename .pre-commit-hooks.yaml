- id: fuse-check
  name: fuse check
  description: Block an ONNX model that will not load on its target, or whose fused nodes will not run as one kernel.
  entry: fuse check
  language: python
  files: (?i)\.onnx$
  # One process takes all files, so that they are probed in one batch.
  require_serial: true
