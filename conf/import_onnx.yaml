defaults:
  - import_onnx_defaults
  - common
  - _self_
