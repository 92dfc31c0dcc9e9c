"""`python -m ivector_torch.import_kaldi`, which is `ivector-torch import_kaldi`."""

from ivector_torch.commands import launch

if __name__ == "__main__":
    launch("import_kaldi")
