"""`python -m ivector_torch.train`, which is `ivector-torch train`."""

from ivector_torch.commands import launch

if __name__ == "__main__":
    launch("train")
