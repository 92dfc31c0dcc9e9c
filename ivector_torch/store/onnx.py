from ivector_torch.model.network import import_onnx  # noqa: F401
