"""`python -m ivector_torch.import_onnx`, which is `ivector-torch import_onnx`."""

from ivector_torch.commands import launch

if __name__ == "__main__":
    launch("import_onnx")
